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
 public:
  static constexpr size_t kMr = Bf16TileEngine::kMr;
  static constexpr size_t kKeyUnit = kPageTokens;
  static constexpr size_t kPrefetchesPerStep = TileSums<float, false>::kTiles;

  // So many stream from L2 fast enough for each strip on its own, whose results then stay in L1.
  static constexpr size_t kStreamedPageBytes = 1280 << 10;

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
    with_tile_sums<float>(meeting.queries.size(), [&](auto sums) {
      for (size_t i = 0; i < meeting.page_count(); ++i) {
        const std::byte* keys = meeting.pages[i] + PageLayout::kKeys;
        sums.start(nullptr, 0, false);
        add_steps(sums, meeting, strip_of(meeting.queries.begin), layout_.steps(),
                  [=](size_t step) { return keys + step * kStepBytes; });
        sums.put(meeting.scores + i * kPageTokens, kKeyBlock);
      }
    });
  }

  AMX_KERNEL void exponentiate(const Meeting& meeting, const float* peaks, float* totals) const {
    const float* scores = meeting.scores;
    std::byte* strip = probabilities_;
    const size_t rows = meeting.queries.size();
    const bool is_long = rows * meeting.keys > kMr * kKeyBlock / 2;
    with_usual<kKeyBlock>(meeting.keys, [&](auto keys) {
      for (size_t row = 0; row < rows; ++row, scores += kKeyBlock, strip += kTileRowBytes) {
        if (is_long && row % kTileRows == 0) keep_tiles_awake();
        const Floats peak = splat(peaks[row]);
        Floats total = load(totals + row * kLanes);
        for (size_t key = 0; key < keys; key += 2 * kLanes) {
          const Floats a = exp2_coarse<true>(load(scores + key) - peak);
          const Floats b = exp2_coarse<true>(load(scores + key + kLanes) - peak);
          total += a + b;
          store_bytes(round_to_bf16<false>(a, b), strip + key / kPageTokens * kStepBytes +
                                                      key % kPageTokens * sizeof(uint16_t));
        }
        store(total, totals + row * kLanes);
      }
    });
  }

  AMX_KERNEL void multiply_values(Meeting& meeting, float* out, bool accumulate) const {
    const size_t stride = layout_.channels();
    with_tile_sums<float>(meeting.queries.size(), [&](auto sums) {
      for (size_t step = 0; step < layout_.steps(); ++step, out += kPanelColumns) {
        const size_t offset = layout_.values() + step * kStepBytes;
        sums.start(out, stride, accumulate);
        add_steps(sums, meeting, probabilities_, meeting.page_count(),
                  [&](size_t page) { return meeting.pages[page] + offset; });
        sums.put(out, stride);
      }
    });
  }

  static const float* value_sizes() { return nullptr; }

 private:
  // The pages stream, and leave L1 to the scores.
  static void add_steps(auto sums, Meeting& meeting, const std::byte* strip, size_t steps,
                        const auto& panel_step) {
    for (size_t step = 0; step < steps; ++step) {
      sums.template add_step<Streams::kPanel>(strip + step * kStepBytes, panel_step(step),
                                              [&](auto) { meeting.prefetcher(); });
    }
  }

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
