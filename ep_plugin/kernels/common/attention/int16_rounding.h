// The operands of attention in int16.
//
// No int32 sum can overflow. A key's norm times a query's is under 2^31, and so is a value's
// largest element times the sum of a query's probabilities in one block of keys.
#pragma once

#include "kernels/common/attention/channel_balance.h"
#include "kernels/common/attention/pages.h"

namespace amx::AMX_BACKEND {

class Int16Rounding {
 public:
  static constexpr float kLargest = 32600;  // an element
  static constexpr float kNorm = 46000;     // of a query or a key
  static constexpr float kTotal = 65000;    // of a query's probabilities

  Int16Rounding(Scratch& scratch, const HeadPath& head)
      : balance_(scratch, head),
        layout_(head.layout()),
        balanced_(scratch.take<float>(layout_.channels())) {}

  const ChannelBalance& balance() const { return balance_; }

  RoundedRow operator()(HeadRow row, bool is_value, std::byte* room) const {
    const float* factors = is_value ? balance_.inverse_values() : balance_.inverse_keys();
    const float norm = is_value ? std::numeric_limits<float>::infinity() : kNorm;
    return {room, round(row, factors, norm, room, kTileRowBytes).scale};
  }

  // Its steps go `stride` bytes apart.
  Int16Fit round_query(HeadRow row, std::byte* out, size_t stride) const {
    return round(row, balance_.keys(), kNorm, out, stride);
  }

 private:
  Int16Fit round(HeadRow row, const float* factors, float norm, std::byte* out,
                 size_t stride) const {
    float* balanced = balanced_;
    const size_t channels = layout_.channels();
    for_each_pair(
        layout_.head_size, channels,
        [=](auto at) { return at.load(row.floats()) * load(factors + at.index); },
        [=](size_t i, Floats first, Floats second) {
          store(first, balanced + i);
          store(second, balanced + i + kLanes);
        });
    const Int16Fit fit = fit_to_int16(balanced, channels, kLargest, norm);
    for (size_t i = 0; i < channels; i += 2 * kLanes) {
      constexpr size_t kStep = PageLayout::kStepChannels;
      store_bytes(round_to_int16(balanced + i, splat(fit.factor)),
                  out + i / kStep * stride + i % kStep * sizeof(int16_t));
    }
    return fit;
  }

  ChannelBalance balance_;
  PageLayout layout_;
  float* balanced_;
};

}  // namespace amx::AMX_BACKEND
