// Attention's two GEMMs in fp32, on the keys and values as they are or as the cache rounds them.
#pragma once

#include "kernels/common/attention/engine.h"
#include "kernels/common/attention/int16_rounding.h"
#include "kernels/common/math.h"

namespace amx::AMX_BACKEND {

// Its own pages are like those of 16 bits, but that a step is plain rows: [32 inputs][32 columns].
class Fp32Attention {
  // So few queries, as in decoding, widen the cache's pages in registers.
  static constexpr size_t kFewQueries = 4;
  static constexpr size_t kSide = kPanelColumns;
  static constexpr size_t kWideStepBytes = kSide * kSide * sizeof(float);

 public:
  // Two vectors of sums for each row, and the operands, in 32 registers or in 16.
  static constexpr size_t kMr = kLanes == 16 || HWY_ARCH_ARM_A64 ? 12 : 6;
  static constexpr size_t kKeyUnit = 2 * kLanes;
  static constexpr size_t kPrefetchesPerStep = kSide / (2 * kLanes);

  // `count` is the number of queries in all. Without a rounding, the keys and values are exact.
  Fp32Attention(Scratch& scratch, const HeadPath& head, size_t most, size_t count,
                const Int16Rounding* rounding)
      : head_(head),
        rounding_(rounding),
        layout_(head.layout()),
        reads_words_(rounding != nullptr && count <= kFewQueries),
        q_(scratch.take<float>(most * layout_.channels())) {
    if (rounding == nullptr) return;
    writer_.emplace(scratch, head, *rounding);
    words_ = scratch.take<std::byte>(layout_.bytes());
  }

  bool set_query(size_t index, HeadRow query) const {
    const Floats factor = splat(query_factor(head_.job.spec));
    const float* sizes = rounding_ != nullptr ? rounding_->balance().keys() : nullptr;
    float* to = q_ + index * layout_.channels();
    for_each_slot(layout_.head_size, [=](auto at) {
      const Floats scaled = at.load(query.floats()) * factor;
      store(sizes != nullptr ? scaled * at.load(sizes) : scaled, to + at.index);
    });
    return true;
  }

  bool reads_cache() const { return reads_words_; }
  size_t page_bytes() const { return PageLayout::kKeys + 2 * layout_.steps() * step_bytes(); }

  void stage(size_t first, size_t end, std::byte* page) const {
    if (!writer_) return stage_exact({first, std::min(first + kPageTokens, end)}, page);
    const std::byte* cached = head_.whole_page(first);
    if (cached == nullptr) writer_->stage(first, end, reads_words_ ? page : words_);
    if (!reads_words_) widen(cached != nullptr ? cached : words_, page);
  }

  void multiply_keys(Meeting& meeting) const {
    const size_t channels = layout_.channels();
    for (size_t key = 0; key < meeting.keys; key += 2 * kLanes) {
      multiply(meeting, {{q_ + meeting.queries.begin * channels, 0, 0, channels},
                         {meeting.pages[key / kPageTokens] + PageLayout::kKeys},
                         key % kPageTokens,
                         layout_.head_size,
                         meeting.scales(PageLayout::kKeyScales, key),
                         {meeting.scores + key, 0, 0, kKeyBlock}});
    }
  }

  static AMX_KERNEL void exponentiate(const Meeting& shared_meeting, const float* peaks,
                                      float* totals) {
    const Meeting meeting = shared_meeting;
    for (size_t row = 0; row < meeting.queries.size(); ++row) {
      float* scores = meeting.scores + row * kKeyBlock;
      const Floats peak = splat(peaks[row]);
      Floats total = load(totals + row * kLanes);
      for (size_t key = 0; key < meeting.seen; key += kLanes) {
        const Floats term = exp2_decay(load(scores + key) - peak);
        total += term;
        store(term * load(meeting.scales(PageLayout::kValueScales, key)), scores + key);
      }
      store(total, totals + row * kLanes);
    }
  }

  void multiply_values(Meeting& meeting, float* out, bool accumulate) const {
    for (size_t channel = 0; channel < layout_.head_size; channel += 2 * kLanes) {
      Product product{{meeting.scores, 0, 0, kKeyBlock},
                      {},
                      channel % kSide,
                      meeting.seen,
                      nullptr,
                      {out + channel, 0, 0, layout_.channels()},
                      accumulate};
      const size_t offset = PageLayout::kKeys + (layout_.steps() + channel / kSide) * step_bytes();
      for (size_t i = 0; i < meeting.page_count(); ++i)
        product.panel[i] = meeting.pages[i] + offset;
      multiply(meeting, product);
    }
  }

  const float* value_sizes() const {
    return rounding_ != nullptr ? rounding_->balance().values() : nullptr;
  }

 private:
  // Some rows times two vectors of columns. Those of the keys have scales, and steps that follow
  // each other. Those of the values have a step in each page.
  struct Product {
    Matrix<const float> rows;
    std::array<const std::byte*, kBlockPages> panel;
    size_t column;
    size_t depth;
    const float* column_scales;
    Matrix<float> out;
    bool accumulate = false;
  };

  size_t step_bytes() const { return reads_words_ ? kStepBytes : kWideStepBytes; }

  // A vector of columns, for one input of a step.
  static HWY_INLINE Floats widened(const std::byte* step, size_t input, size_t column) {
    const Ints words = load_as(kI32, step + input / 2 * kTileRowBytes + offset_in_step(column));
    return hn::ConvertTo(kF32,
                         hn::ShiftRight<16>(input % 2 == 0 ? hn::ShiftLeft<16>(words) : words));
  }

  AMX_KERNEL void widen(const std::byte* words, std::byte* page) const {
    std::memcpy(page, words, PageLayout::kKeys);
    auto* to = reinterpret_cast<float*>(page + PageLayout::kKeys);
    for (size_t step = PageLayout::kKeys; step < layout_.bytes(); step += kStepBytes) {
#pragma GCC unroll 2
      for (size_t input = 0; input < kSide; ++input, to += kSide) {
        for (size_t column = 0; column < kSide; column += kLanes)
          store(widened(words + step, input, column), to + column);
      }
    }
  }

  // Past the last token it repeats that one, which meets only zeros.
  AMX_KERNEL void stage_exact(Range tokens, std::byte* page) const {
    const size_t size = layout_.head_size;
    auto* keys = reinterpret_cast<float*>(page + PageLayout::kKeys);
    float* values = keys + layout_.channels() * kSide;
    std::fill(reinterpret_cast<float*>(page), keys, 1.0F);
    const float* rows[kPageTokens] = {};
    const auto find_rows = [&](bool is_value) {
      head_.for_each_row(tokens, is_value, [&](size_t index, HeadRow row) {
        rows[index - tokens.begin] = row.floats();
      });
      std::fill(rows + tokens.size(), rows + kPageTokens, rows[tokens.size() - 1]);
    };
    find_rows(false);
    for (size_t key = 0; key < round_up(tokens.size(), kKeyUnit); key += kLanes) {
      for_each_slot(size, [&](auto at) {
        Floats square[kLanes];
        unrolled<kLanes>([&](auto i) { square[i] = at.load(rows[key + i]); });
        if (key < tokens.size()) transpose(square);  // The others are hidden.
        unrolled<kLanes>([&](auto i) { store(square[i], keys + (at.index + i) * kSide + key); });
      });
    }
    find_rows(true);
    for (size_t slot = 0; slot < round_up(tokens.size(), 2); ++slot) {
      const float* from = rows[slot];
      for_each_pair(
          size, size, [=](auto at) { return at.load(from); },
          [=](size_t channel, Floats first, Floats second) {
            float* to = values + (round_down(channel, kSide) + slot) * kSide + channel % kSide;
            store(first, to);
            store(second, to + kLanes);
          });
    }
  }

  void multiply(Meeting& meeting, const Product& product) const {
    const size_t pairs = meeting.queries.size() / 2;
    if (reads_words_) {
      with_constant<kFewQueries / 2>(
          pairs, [&](auto count) { multiply_rows<2 * count, true>(product, meeting.prefetcher); });
    } else {
      with_constant<kMr / 2>(
          pairs, [&](auto count) { multiply_rows<2 * count, false>(product, meeting.prefetcher); });
    }
  }

  template <size_t kRows, bool kWords>
  static AMX_KERNEL void multiply_rows(const Product& shared_product, PagePrefetcher& prefetcher) {
    const Product product = shared_product;
    const bool of_keys = product.column_scales != nullptr;
    const size_t stride = product.rows.stride;
    Floats sums[2 * kRows];
    unrolled<2 * kRows>([&](auto i) {
      sums[i] = product.accumulate ? load(product.out[i / 2] + i % 2 * kLanes) : splat(0);
    });
    for (size_t first = 0; first < product.depth; first += kSide) {
      const size_t index = first / kSide;
      const std::byte* step =
          of_keys ? product.panel[0] + index * (kWords ? kStepBytes : kWideStepBytes)
                  : shared_product.panel[index];
      const float* scalars = product.rows.data + first;
      const auto add_input = [&](size_t input) {
        Floats columns[2];
        unrolled<2>([&](auto i) {
          const size_t column = product.column + i * kLanes;
          columns[i] = kWords ? widened(step, input, column)
                              : load_as(kF32, step + (input * kSide + column) * sizeof(float));
        });
        unrolled<2 * kRows>([&](auto i) {
          sums[i] = hn::MulAdd(splat(scalars[i / 2 * stride + input]), columns[i % 2], sums[i]);
        });
      };
      // An odd depth is followed by a zero.
      for (size_t pair = 0; 2 * pair < std::min(kSide, product.depth - first); ++pair) {
        add_input(2 * pair);
        add_input(2 * pair + 1);
      }
      prefetcher();
    }
    unrolled<2 * kRows>([&](auto i) {
      store(of_keys ? sums[i] * load(product.column_scales + i % 2 * kLanes) : sums[i],
            product.out[i / 2] + i % 2 * kLanes);
    });
  }

  const HeadPath& head_;
  const Int16Rounding* rounding_;
  PageLayout layout_;
  bool reads_words_;
  float* q_;
  std::optional<PageWriter<Int16Rounding>> writer_;
  std::byte* words_ = nullptr;  // a page
};

}  // namespace amx::AMX_BACKEND
