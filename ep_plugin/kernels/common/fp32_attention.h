// Attention's two products in fp32, for the back ends without tiles. See attention.h.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/backend.h"
#include "kernels/common/simd.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

class Fp32Attention {
  // 4 x 3 sums, 3 operands and a broadcast fill AVX2's 16 registers. AVX-512 has 32.
  static constexpr size_t kRows = kLanes == 16 ? 8 : 4;
  static constexpr size_t kVectors = 3;

 public:
  static constexpr size_t kQueries = kVectors * kLanes;
  static constexpr size_t kKeyUnit = kRows;
  static constexpr size_t kChannelUnit = kRows;
  static constexpr size_t kTaskTokens = 192;

  Fp32Attention(Scratch& scratch, std::span<const float*> path, const Heads& heads)
      : size_(heads.size),
        stride_(spread_stride<float>(heads.size)),
        keys_(copy(scratch, path, 0)),
        values_(copy(scratch, path, heads.kv_width() / 2)) {}

  void set_queries(const float* q) { q_ = q; }

  AMX_KERNEL void score(Range keys, size_t vectors, float* scores) const {
    with_constant<kVectors>(vectors, [&](auto count) {
      for (size_t key = 0; key < keys.size(); key += kRows) {
        multiply<count>({keys_ + (keys.begin + key) * stride_, stride_, 1}, q_, size_,
                        scores + key * kQueries, false);
      }
    });
  }

  static HWY_INLINE void set_weights(float* scores, size_t key, size_t lane, Floats a, Floats b) {
    store(a, scores + key * kQueries + lane);
    store(b, scores + (key + 1) * kQueries + lane);
  }

  AMX_KERNEL void mix(Range keys, size_t vectors, const float* weights, float* out) const {
    with_constant<kVectors>(vectors, [&](auto count) {
      for (size_t channel = 0; channel < size_; channel += kRows) {
        multiply<count>({values_ + keys.begin * stride_ + channel, 1, stride_}, weights,
                        keys.size(), out + channel * kQueries, keys.begin > 0);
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
  AMX_KERNEL const float* copy(Scratch& scratch, std::span<const float*> path,
                               size_t offset) const {
    constexpr size_t kKeysAhead = 8;
    const size_t count = round_up(path.size(), kKeyUnit) * stride_;
    auto* rows = scratch.take<float>(count);
    for (size_t key = 0; key < path.size(); ++key) {
      const float* from = path[key] + offset;
      float* to = rows + key * stride_;
      const float* later = path[std::min(key + kKeysAhead, path.size() - 1)] + offset;
      for_each_slot(size_, [&](auto at) {
        prefetch(later + at.index);
        store(at.load(from), to + at.index);
      });
    }
    std::fill(rows + path.size() * stride_, rows + count, 0.0F);
    return rows;
  }

  // out[row][lane] (+)= the sum over k of scalars[row][k] * lanes[k][lane]
  template <size_t kCount>
  static void multiply(Scalars scalars, const float* lanes, size_t depth, float* out,
                       bool accumulate) {
    Floats sums[kRows][kCount];
    unrolled<kRows * kCount>([&](auto i) {
      const float* from = out + i / kCount * kQueries + i % kCount * kLanes;
      sums[i / kCount][i % kCount] = accumulate ? load(from) : splat(0);
    });
#pragma GCC unroll 2
    for (size_t k = 0; k < depth; ++k, scalars.data += scalars.depth_stride, lanes += kQueries) {
      Floats operands[kCount];
      unrolled<kCount>([&](auto v) { operands[v] = load(lanes + v * kLanes); });
      unrolled<kRows>([&](auto row) {
        const Floats scalar = splat(scalars.data[row * scalars.row_stride]);
        unrolled<kCount>(
            [&](auto v) { sums[row][v] = hn::MulAdd(scalar, operands[v], sums[row][v]); });
      });
    }
    unrolled<kRows * kCount>([&](auto i) {
      store(sums[i / kCount][i % kCount], out + i / kCount * kQueries + i % kCount * kLanes);
    });
  }

  size_t size_;
  size_t stride_;
  const float* keys_;
  const float* values_;
  const float* q_ = nullptr;
};

}  // namespace amx::AMX_BACKEND
