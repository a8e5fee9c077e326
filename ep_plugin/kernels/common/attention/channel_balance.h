// How large each channel of one head's keys and values is. Integers give a whole key one scale, so
// an outlier channel would leave the others few bits. Keys are therefore divided by these sizes and
// queries multiplied by them, which changes no score; values likewise, until after the sum.
//
// The sizes come from a sample of the row's own tokens. So they need no calibration, and owe
// nothing to the rest of the batch.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/common/attention/job.h"

namespace amx::AMX_BACKEND {

class ChannelBalance {
  // Under a causal mask the sample is the row's start, so earlier queries cannot use it.
  static constexpr size_t kSample = kExactTokens;
  // No key or value of any sensible size then overflows as it is divided.
  static constexpr float kLeast = 0x1p-30F;

 public:
  // The arrays are zero past the head's size, to a whole number of pairs of vectors.
  ChannelBalance(Scratch& scratch, const HeadPath& head)
      : padded_(round_up(head.size(), 2 * kLanes)), keys_(scratch.take<float>(4 * padded_)) {
    const size_t size = head.size();
    const bool causal = head.job.plan.causal;
    std::fill_n(keys_, 4 * padded_, 0.0F);
    float* values = keys_ + padded_;
    measure(head, causal ? kSample : head.path.size(), size);
    // At the start of a row, a slow rotation has not yet carried a channel into its partner.
    const size_t half = size / 2;
    for (size_t i = 0; i < half && causal; ++i)
      keys_[i] = keys_[half + i] = std::max(keys_[i], keys_[half + i]);
    // A tiny key channel may meet a huge query. A tiny value is more likely chance.
    const float usual_key = raise_to(keys_, size, 0x1p-12F);
    raise_to(values, size, 0x1p-2F);
    // A large key channel may meet an ordinary query and rule the score, so it keeps some extra
    // bits.
    Floats squares = splat(0);
    for_each_slot(size, [&](auto at) {
      const Floats excess = hn::Clamp(at.load(keys_) / splat(usual_key), splat(1), splat(9));
      at.store(at.load(keys_) / hn::Sqrt(excess), keys_);
      squares += hn::IfThenElseZero(hn::FirstN(kF32, at.count), excess);
      at.store(splat(1) / at.load(keys_), keys_ + 2 * padded_);
      at.store(splat(1) / at.load(values), values + 2 * padded_);
    });
    key_norm_ = std::sqrt(hn::ReduceSum(kF32, squares)) / 2;  // A channel is about half its peak.
  }

  float key_norm() const { return key_norm_; }  // roughly, once balanced
  const float* keys() const { return keys_; }
  const float* values() const { return keys_ + padded_; }
  const float* inverse_keys() const { return keys_ + 2 * padded_; }
  const float* inverse_values() const { return keys_ + 3 * padded_; }

 private:
  // Several rows far apart at a time, as memory serves several streams faster than one.
  AMX_KERNEL void measure(const HeadPath& head, size_t span, size_t channels) const {
    constexpr size_t kRows = 4;
    float* const peaks[] = {keys_, keys_ + padded_};
    for (size_t first = 0; first < kSample / kRows; ++first) {
      const float* rows[2][kRows];
      unrolled<kRows>([&](auto i) {
        const size_t index = (first + i * kSample / kRows) * span / kSample;
        rows[0][i] = head.row(index, false).floats();
        rows[1][i] = head.row(index, true).floats();
      });
      for_each_slot(channels, [&](auto at) {
        unrolled<2>([&](auto kind) {
          Floats peak = load(peaks[kind] + at.index);
          unrolled<kRows>([&](auto i) {
            const Floats size = hn::Abs(at.load(rows[kind][i]));
            peak = hn::IfThenElse(size > peak, size, peak);  // never NaN
          });
          store(peak, peaks[kind] + at.index);
        });
      });
    }
  }

  // To within a quarter. It is found bit by bit from the top, since sizes order as their bits do:
  // sorting them is too slow for decoding, where one token pays for it.
  AMX_KERNEL float median_of(const float* sizes, size_t count) const {
    const size_t smaller = count / 2 + (padded_ - count);  // The padding is zeros.
    int32_t median = 0;
    for (int32_t bit = 1 << 30; bit >= 1 << 21; bit /= 2) {
      const Ints trial = hn::Set(kI32, median | bit);
      size_t below = 0;
      for (size_t i = 0; i < padded_; i += kLanes)
        below += hn::CountTrue(kI32, hn::BitCast(kI32, load(sizes + i)) < trial);
      median |= bit * static_cast<int32_t>(below <= smaller);
    }
    return std::bit_cast<float>(median);
  }

  // No size stays below `least` times the median, which it returns.
  float raise_to(float* sizes, size_t count, float least) const {
    const float found = median_of(sizes, count);
    const float median = found > 0 ? std::max(found, kLeast) : 1;
    for_each_slot(
        count, [=](auto at) { at.store(hn::Max(at.load(sizes), splat(median * least)), sizes); });
    return median;
  }

  size_t padded_;
  float* keys_;
  float key_norm_ = 0;
};

}  // namespace amx::AMX_BACKEND
