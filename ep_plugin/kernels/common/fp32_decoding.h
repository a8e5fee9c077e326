// Fp32Attention's two GEMMs for a few lanes, as in decoding. They read the keys and values where
// they lie. Each sum takes its terms in Fp32Attention's order, and so has the same bits.
#pragma once

#include "kernels/common/attention_engine.h"

namespace amx::AMX_BACKEND {

// Up to this many queries would leave most of a vector idle.
inline constexpr size_t kFewLanes = kLanes / 2;

// The arrays and the ranges of keys are those of an engine with these two constants.
template <size_t kQueries, size_t kKeyUnit>
class Fp32Decoding {
  // Keys at a time. Shorter vectors take several, so that no sum waits on its own latency.
  static constexpr size_t kGroup = 16;
  static_assert(kKeyBlock % kGroup == 0 && kGroup % kLanes == 0);

 public:
  Fp32Decoding(Scratch& scratch, size_t size)
      : size_(size),
        stride_(round_up(size, kLanes)),
        sums_(scratch.take<float>(kFewLanes * stride_)) {}

  // With a key in each lane of the vector.
  AMX_KERNEL void multiply_keys(const HeadKeys& head, Range keys, size_t lanes, const float* q,
                                float* scores) const {
    for (size_t key = keys.begin; key < keys.end; key += kGroup, scores += kGroup * kQueries) {
      const auto rows = head.keys.some<kGroup>(key);
      const auto later = key + kGroup < keys.end ? head.keys.some<kGroup>(key + kGroup)
                                                 : head.values.some<kGroup>(keys.begin);
      Floats sums[kGroup / kLanes][kLanes];  // On NEON, Highway's `= {}` would not zero them.
      unrolled<kGroup>([&](auto i) { sums[i / kLanes][i % kLanes] = splat(0); });
      for_each_slot(size_, [&](auto at) {
        for (size_t part = 0; part < kGroup / kLanes; ++part) {
          Floats square[kLanes];
          unrolled<kLanes>([&](auto i) {
            prefetch(later[part * kLanes + i] + at.index);
            square[i] = at.load(rows[part * kLanes + i]);
          });
          transpose(square);
          for (size_t lane = 0; lane < lanes; ++lane) {
            const float* channels = q + at.index * kQueries + lane;
            Floats sum = sums[part][lane];
            unrolled<kLanes>([&](auto i) {
              if (i < at.count) sum = hn::MulAdd(square[i], splat(channels[i * kQueries]), sum);
            });
            sums[part][lane] = sum;
          }
        }
      });
      for (size_t part = 0; part < kGroup / kLanes; ++part) {
        transpose(sums[part]);
        unrolled<kLanes>(
            [&](auto i) { store(sums[part][i], scores + (part * kLanes + i) * kQueries); });
      }
    }
  }

  // With a channel in each lane of the vector.
  AMX_KERNEL void multiply_values(const HeadKeys& head, Range keys, size_t lanes,
                                  const float* weights, float* out, const float* decay) const {
    for (size_t lane = 0; lane < lanes; ++lane) {
      for (size_t i = 0; i < stride_; ++i)
        sums_[lane * stride_ + i] =
            decay != nullptr && i < size_ ? out[i * kQueries + lane] * decay[lane] : 0;
    }
    for (size_t key = keys.begin; key < keys.end; key += kKeyUnit, weights += kKeyUnit * kQueries) {
      const auto rows = head.values.some<kKeyUnit>(key);
      const HeadRows& next = key + kGroup < keys.end ? head.values : head.keys;
      const auto later = next.some<kKeyUnit>(key + kGroup);
      for_each_slot(size_, [&](auto at) {
        Floats values[kKeyUnit];
        unrolled<kKeyUnit>([&](auto i) {
          prefetch(later[i] + at.index);
          values[i] = at.load(rows[i]);
        });
        for (size_t lane = 0; lane < lanes; ++lane) {
          float* to = sums_ + lane * stride_ + at.index;
          Floats sum = load(to);
          unrolled<kKeyUnit>([&](auto i) {
            sum = hn::MulAdd(values[i], splat(weights[i * kQueries + lane]), sum);
          });
          store(sum, to);
        }
      });
    }
    for (size_t i = 0; i < size_; ++i) {
      store(splat(0), out + i * kQueries);
      for (size_t lane = 0; lane < lanes; ++lane)
        out[i * kQueries + lane] = sums_[lane * stride_ + i];
    }
  }

 private:
  size_t size_;
  size_t stride_;
  float* sums_;  // [lane][channel]
};

}  // namespace amx::AMX_BACKEND
