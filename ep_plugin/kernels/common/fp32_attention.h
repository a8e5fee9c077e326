// Attention's two GEMMs in fp32. See attention_engine.h.
#pragma once

#include "kernels/common/attention_engine.h"
#include "kernels/common/fp32_decoding.h"
#include "kernels/common/math.h"

namespace amx::AMX_BACKEND {

class Fp32Attention {
  // 4 x 3 sums, 3 operands and a broadcast fill AVX2's 16 registers. AVX-512 has 32.
  static constexpr size_t kMr = kLanes == 16 ? 8 : 4;
  static constexpr size_t kVectors = 3;

 public:
  static constexpr size_t kQueries = kVectors * kLanes;
  static constexpr size_t kKeyUnit = kMr;
  static constexpr size_t kChannelUnit = kMr;
  static constexpr size_t kTaskLanes = 384;

  Fp32Attention(Scratch& scratch, size_t size, size_t most_keys)
      : size_(size),
        stride_(spread_stride<float>(size)),
        keys_(scratch.take<float>(most_keys * stride_)),
        values_(scratch.take<float>(most_keys * stride_)),
        decoding_(scratch, size) {}

  bool set_queries(const float* q, std::span<const Lane> lanes) {
    q_ = q;
    lanes_ = lanes.size();
    return true;
  }

  // Few lanes read the rows in place. No other block follows theirs.
  void stage(const HeadKeys& head, size_t count) {
    head_ = head;
    if (lanes_ <= kFewLanes) return;
    copy(head.keys, count, keys_);
    copy(head.values, count, values_);
  }

  AMX_KERNEL void multiply_keys(Range keys, size_t vectors, float* scores,
                                LanePrefetcher& prefetcher) const {
    if (lanes_ <= kFewLanes) return decoding_.multiply_keys(head_, keys, lanes_, q_, scores);
    with_constant<kVectors>(vectors, [&](auto count) {
      for (size_t key = 0; key < keys.size(); key += kMr) {
        prefetcher();
        multiply<count>({keys_ + (keys.begin + key) * stride_, stride_, 1}, q_, size_,
                        scores + key * kQueries, nullptr);
      }
    });
  }

  static Floats exponentiate(Range keys, size_t lane, Floats peak, float* scores) {
    Floats total = splat(0);
    for (size_t key = 0; key < keys.size(); key += 2) {
      float* pair = scores + key * kQueries + lane;
      const Floats a = exp2_decay(load(pair) - peak);
      const Floats b = exp2_decay(load(pair + kQueries) - peak);
      total += a + b;
      store(a, pair);
      store(b, pair + kQueries);
    }
    return total;
  }

  AMX_KERNEL void multiply_values(Range keys, size_t vectors, const float* weights, float* out,
                                  const float* decay, LanePrefetcher& prefetcher) const {
    if (lanes_ <= kFewLanes)
      return decoding_.multiply_values(head_, keys, lanes_, weights, out, decay);
    with_constant<kVectors>(vectors, [&](auto count) {
      for (size_t channel = 0; channel < size_; channel += kMr) {
        prefetcher();
        multiply<count>({values_ + keys.begin * stride_ + channel, 1, stride_}, weights,
                        keys.size(), out + channel * kQueries, decay);
      }
    });
  }

 private:
  struct Scalars {
    const float* data;
    size_t row_stride;
    size_t depth_stride;
  };

  // In kv, a head's rows lie so far apart that they would all fall into the same cache sets.
  AMX_KERNEL void copy(const HeadRows& head, size_t count, float* rows) const {
    constexpr size_t kKeysAhead = 8;
    for (size_t key = 0; key < count; ++key) {
      const float* from = head[key];
      const float* later = head[key + kKeysAhead];
      float* to = rows + key * stride_;
      for_each_slot(size_, [&](auto at) {
        prefetch(later + at.index);
        store(at.load(from), to + at.index);
      });
    }
  }

  // out[row][lane] = out[row][lane] * decay[lane] + the sum over k of scalars[row][k] *
  // lanes[k][lane]
  template <size_t kCount>
  static void multiply(Scalars scalars, const float* lanes, size_t depth, float* out,
                       const float* decay) {
    Floats sums[kMr][kCount];
    unrolled<kMr * kCount>([&](auto i) {
      const float* from = out + i / kCount * kQueries + i % kCount * kLanes;
      sums[i / kCount][i % kCount] =
          decay != nullptr ? load(from) * load(decay + i % kCount * kLanes) : splat(0);
    });
#pragma GCC unroll 2
    for (size_t k = 0; k < depth; ++k, scalars.data += scalars.depth_stride, lanes += kQueries) {
      Floats operands[kCount];
      unrolled<kCount>([&](auto v) { operands[v] = load(lanes + v * kLanes); });
      unrolled<kMr>([&](auto row) {
        const Floats scalar = splat(scalars.data[row * scalars.row_stride]);
        unrolled<kCount>(
            [&](auto v) { sums[row][v] = hn::MulAdd(scalar, operands[v], sums[row][v]); });
      });
    }
    unrolled<kMr * kCount>([&](auto i) {
      store(sums[i / kCount][i % kCount], out + i / kCount * kQueries + i % kCount * kLanes);
    });
  }

  size_t size_;
  size_t stride_;
  float* keys_;
  float* values_;
  Fp32Decoding<kQueries, kKeyUnit> decoding_;
  HeadKeys head_;
  const float* q_ = nullptr;
  size_t lanes_ = 0;
};

}  // namespace amx::AMX_BACKEND
