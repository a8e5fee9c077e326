// Attention's two GEMMs on bf16 tiles. A page's keys are a panel, and its values one step of a
// panel, so both are calls of the GEMM's micro-kernel on the pages as they lie.
#pragma once

#include "kernels/amx/tile_engine.h"
#include "kernels/common/attention/pages.h"
#include "kernels/common/attention/task.h"

namespace amx::AMX_BACKEND {

class Bf16Rounding {
 public:
  Bf16Rounding(Scratch& /*scratch*/, const HeadPath& head) : size_(head.size()) {}

  RoundedRow operator()(HeadRow row, bool /*is_value*/, std::byte* room) const {
    return round(row, 1, room);
  }

  RoundedRow round(HeadRow row, float factor, std::byte* room) const {
    if (row.is_bf16) return {row.data};
    store_bf16_head<true>(
        size_, [=](auto at) { return at.load(row.floats()) * splat(factor); }, room);
    return {room};
  }

 private:
  size_t size_;
};

class TileAttention {
  using Engine = Bf16TileEngine;

 public:
  static constexpr size_t kMr = Engine::kMr;
  static constexpr size_t kKeyUnit = kPageTokens;
  static constexpr size_t kPrefetchesPerStep = 1;

  // As a scheme.
  using Rounding = Bf16Rounding;
  using ThreadState = TileThread;
  static constexpr bool kTakesBf16 = true;
  static void attend(const HeadPath& head, std::span<const Query> queries);

  TileAttention(Scratch& scratch, const HeadPath& head, size_t most)
      : rounding_(scratch, head),
        writer_(scratch, head, rounding_),
        layout_(head.layout()),
        factor_(query_factor(head.job.spec)),
        q_(scratch.take<std::byte>(most * layout_.steps() * kTileRowBytes)),
        probabilities_(scratch.take<std::byte>(kBlockPages * kStepBytes)),
        room_(scratch.take<std::byte>(layout_.steps() * kTileRowBytes)) {}

  bool set_query(size_t index, HeadRow query) const {
    const std::byte* from = rounding_.round(query, factor_, room_).data;
    std::byte* to = strip_of(index) + index % kMr * kTileRowBytes;
    for (size_t i = 0, end = layout_.steps() * kTileRowBytes; i < end; i += kVectorBytes)
      store_bytes(load_as(kI32, from + i), to + i / kTileRowBytes * kStepBytes + i % kTileRowBytes);
    return true;
  }

  static bool reads_cache() { return true; }
  size_t page_bytes() const { return layout_.bytes(); }
  void stage(size_t first, size_t end, std::byte* page) const { writer_.stage(first, end, page); }

  AMX_KERNEL void multiply_keys(Meeting& meeting) const {
    for (size_t i = 0; i < meeting.page_count(); ++i) {
      Engine::micro_kernel({.strip = strip_of(meeting.queries.begin),
                            .rows = meeting.queries.size(),
                            .stored = meeting.pages[i] + PageLayout::kKeys,
                            .steps = layout_.steps(),
                            .sums = meeting.scores + i * kPageTokens,
                            .stride = kKeyBlock,
                            .accumulate = false},
                           [&] { meeting.prefetcher(); });
    }
  }

  AMX_KERNEL void exponentiate(const Meeting& meeting, const float* peaks, float* totals) const {
    const size_t keys = meeting.keys;
    const float* scores = meeting.scores;
    std::byte* strip = probabilities_;
    for (size_t row = 0, rows = meeting.queries.size(); row < rows;
         ++row, scores += kKeyBlock, strip += kTileRowBytes) {
      const Floats peak = splat(peaks[row]);
      Floats total = load(totals + row * kLanes);
      for (size_t key = 0; key < keys; key += 2 * kLanes) {
        const Floats a = exp2_coarse<true>(load(scores + key) - peak);
        const Floats b = exp2_coarse<true>(load(scores + key + kLanes) - peak);
        total += a + b;
        store_bytes(round_to_bf16<false>(a, b),
                    strip + key / kPageTokens * kStepBytes + key % kPageTokens * sizeof(uint16_t));
      }
      store(total, totals + row * kLanes);
    }
  }

  AMX_KERNEL void multiply_values(Meeting& meeting, float* out, bool accumulate) const {
    for (size_t step = 0; step < layout_.steps(); ++step) {
      const size_t offset = layout_.values() + step * kStepBytes;
      Engine::multiply_steps(
          {.strip = probabilities_,
           .rows = meeting.queries.size(),
           .stored = nullptr,
           .steps = meeting.page_count(),
           .sums = out + step * kPanelColumns,
           .stride = layout_.channels(),
           .accumulate = accumulate},
          [&](size_t page) { return meeting.pages[page] + offset; }, [&] { meeting.prefetcher(); });
    }
  }

  static const float* value_sizes() { return nullptr; }

 private:
  std::byte* strip_of(size_t query) const {
    return q_ + query / kMr * layout_.steps() * kStepBytes;
  }

  Bf16Rounding rounding_;
  PageWriter<Bf16Rounding> writer_;
  PageLayout layout_;
  float factor_;
  std::byte* q_;              // in strips
  std::byte* probabilities_;  // a strip
  std::byte* room_;           // for a query
};

inline void TileAttention::attend(const HeadPath& head, std::span<const Query> queries) {
  AttentionTask<TileAttention>(head, queries).run();
}

}  // namespace amx::AMX_BACKEND
