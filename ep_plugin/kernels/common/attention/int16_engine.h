// Attention's two GEMMs in int16, at twice the rate of fp32, with the inner loop of the other
// GEMMs.
#pragma once

#include "kernels/common/attention/engine.h"
#include "kernels/common/attention/int16_rounding.h"
#include "kernels/common/integer_engine.h"

namespace amx::AMX_BACKEND {

template <class Instruction>
class Int16Attention {
  // Rounding moves a score by 1e-5 of the two norms' product, here in bits. Large biases, as Qwen2
  // has, can make that matter.
  static constexpr float kLargestScore = 120;
  static constexpr float kTiny = 0x1p-100F;  // keeps a reciprocal finite

 public:
  static constexpr size_t kMr = kLanes == 16 ? 12 : 6;
  static constexpr size_t kKeyUnit = kPageTokens;
  static constexpr size_t kPrefetchesPerStep = kPanelColumns / (2 * kLanes);

  Int16Attention(Scratch& scratch, const HeadPath& head, size_t most, const Int16Rounding& rounding)
      : rounding_(rounding),
        writer_(scratch, head, rounding),
        layout_(head.layout()),
        factor_(query_factor(head.job.spec)),
        q_(scratch.take<std::byte>(most * layout_.steps() * kTileRowBytes)),
        q_scales_(scratch.take<float>(most)),
        probabilities_(scratch.take<std::byte>(kBlockPages * kStripStepBytes)) {}

  bool set_query(size_t index, HeadRow query) const {
    const Int16Fit fit = rounding_.round_query(query, strip_of(index) + index % kMr * kTileRowBytes,
                                               kStripStepBytes);
    q_scales_[index] = fit.scale * factor_;
    return !(fit.norm * factor_ * rounding_.balance().key_norm() > kLargestScore);
  }

  static bool reads_cache() { return true; }
  size_t page_bytes() const { return layout_.bytes(); }
  void stage(size_t first, size_t end, std::byte* page) const { writer_.stage(first, end, page); }

  void multiply_keys(Meeting& meeting) const {
    const std::byte* strip = strip_of(meeting.queries.begin);
    for (size_t key = 0; key < meeting.keys; key += 2 * kLanes) {
      const std::byte* keys =
          meeting.pages[key / kPageTokens] + PageLayout::kKeys + offset_in_step(key % kPageTokens);
      multiply(meeting, {strip,
                         {keys},
                         layout_.steps(),
                         q_scales_ + meeting.queries.begin,
                         meeting.scales(PageLayout::kKeyScales, key),
                         {meeting.scores + key, 0, 0, kKeyBlock}});
    }
  }

  // Each value's scale is folded into its probabilities.
  AMX_KERNEL void exponentiate(const Meeting& shared_meeting, const float* peaks, float* totals) {
    const Meeting meeting = shared_meeting;
    for (size_t row = 0; row < meeting.queries.size(); ++row) {
      float* scores = meeting.scores + row * kKeyBlock;
      const Floats peak = splat(peaks[row]);
      Floats total = load(totals + row * kLanes);
      Floats scaled_total = splat(0);
      Floats largest = splat(kTiny);
      for (size_t key = 0; key < meeting.keys; key += 2 * kLanes) {
        const float* scales = meeting.scales(PageLayout::kValueScales, key);
        Floats a = exp2_coarse(load(scores + key) - peak);
        Floats b = exp2_coarse(load(scores + key + kLanes) - peak);
        total += a + b;
        a *= load(scales);
        b *= load(scales + kLanes);
        scaled_total += a + b;
        largest = hn::Max(largest, hn::Max(a, b));
        store(a, scores + key);
        store(b, scores + key + kLanes);
      }
      store(total, totals + row * kLanes);
      // The sum comes first, as it is the one that keeps a NaN.
      probability_scales_[row] =
          std::max(hn::ReduceSum(kF32, scaled_total) * (1 / Int16Rounding::kTotal),
                   hn::ReduceMax(kF32, largest) * (1 / Int16Rounding::kLargest));
    }
    std::byte* strip = probabilities_;
    for (size_t row = 0; row < meeting.queries.size(); ++row, strip += kTileRowBytes) {
      const Floats factor = splat(1 / probability_scales_[row]);
      for (size_t key = 0; key < meeting.keys; key += 2 * kLanes) {
        store_bytes(
            round_to_int16(meeting.scores + row * kKeyBlock + key, factor),
            strip + key / kPageTokens * kStripStepBytes + key % kPageTokens * sizeof(int16_t));
      }
    }
  }

  void multiply_values(Meeting& meeting, float* out, bool accumulate) const {
    for (size_t channel = 0; channel < layout_.head_size; channel += 2 * kLanes) {
      Product product{probabilities_,      {},      meeting.page_count(),
                      probability_scales_, nullptr, {out + channel, 0, 0, layout_.channels()},
                      accumulate};
      const size_t offset = layout_.values() + channel / kPanelColumns * kStepBytes +
                            offset_in_step(channel % kPanelColumns);
      for (size_t i = 0; i < product.steps; ++i) product.panel[i] = meeting.pages[i] + offset;
      multiply(meeting, product);
    }
  }

  const float* value_sizes() const { return rounding_.balance().values(); }

 private:
  static constexpr size_t kStripStepBytes = kMr * kTileRowBytes;

  // A strip times two vectors of columns. Those of the keys have scales, and steps that follow each
  // other. Those of the values have a step in each page.
  struct Product {
    const std::byte* strip;
    std::array<const std::byte*, kBlockPages> panel;
    size_t steps;
    const float* row_scales;
    const float* column_scales;
    Matrix<float> out;
    bool accumulate = false;
  };

  std::byte* strip_of(size_t query) const {
    return q_ + query / kMr * layout_.steps() * kStripStepBytes;
  }

  static void multiply(Meeting& meeting, const Product& product) {
    with_constant<kMr / 2>(meeting.queries.size() / 2, [&](auto pairs) {
      multiply_rows<2 * pairs>(product, meeting.prefetcher);
    });
  }

  template <size_t kRows>
  static AMX_KERNEL void multiply_rows(const Product& product, PagePrefetcher& prefetcher) {
    const bool of_keys = product.column_scales != nullptr;
    const auto words = [&](size_t step, size_t word, size_t i) {
      const std::byte* from = of_keys ? product.panel[0] + step * kStepBytes : product.panel[step];
      return load_as(kI32, from + word * kTileRowBytes + offset_in_step(i * kLanes));
    };
    Ints sums[2 * kRows] = {};
    add_products<kMr, kTileRows, Instruction>(product.strip, words, product.steps, sums,
                                              prefetcher);

    const Matrix<float> out = product.out;
    const float* row_scales = product.row_scales;
    const auto finish = [&](const auto& scaled) {
#pragma GCC unroll 32
      for (size_t i = 0; i < 2 * kRows; ++i) {
        float* to = out[i / 2] + i % 2 * kLanes;
        store(
            scaled(hn::ConvertTo(kF32, in_register(sums[i])), splat(row_scales[i / 2]), i % 2, to),
            to);
      }
    };
    if (of_keys) {
      const Floats scales[] = {load(product.column_scales), load(product.column_scales + kLanes)};
      finish([&](Floats sum, Floats scale, size_t i, float*) { return sum * scales[i] * scale; });
    } else {
      const bool accumulate = product.accumulate;
      finish([&](Floats sum, Floats scale, size_t, float* to) {
        return hn::MulAdd(sum, scale, accumulate ? load(to) : splat(0));
      });
    }
  }

  const Int16Rounding& rounding_;
  PageWriter<Int16Rounding> writer_;
  PageLayout layout_;
  float factor_;
  std::byte* q_;  // in strips
  float* q_scales_;
  std::byte* probabilities_;  // a strip
  float probability_scales_[kMr] = {};
};

}  // namespace amx::AMX_BACKEND
