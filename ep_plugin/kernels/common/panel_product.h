// A small GEMM in fp32, for operands that are not packed weights. Each sum takes its terms in
// order.
#pragma once

#include "kernels/common/simd.h"

namespace amx::AMX_BACKEND {

// Calls finish(row, column, sums) for each vector of a @ b, taking kMostRows at a time. `a` is
// indexed as a Matrix is. `b` is kVectors wide, and has no gaps.
template <size_t kVectors, size_t kMostRows = 4, class Left = Matrix<const float>, class Finish>
inline void multiply_panel(Left a, const float* b, const Finish& finish) {
  for (size_t first = 0; first < a.rows; first += kMostRows) {
    with_constant<kMostRows>(a.rows - first, [&](auto rows) {
      constexpr size_t kRows = decltype(rows)::value;
      Floats sums[kRows * kVectors];
      unrolled<kRows * kVectors>([&](auto i) { sums[i] = splat(0); });
      for (size_t depth = 0; depth < a.columns; ++depth) {
        Floats right[kVectors];
        unrolled<kVectors>([&](auto i) { right[i] = load(b + (depth * kVectors + i) * kLanes); });
        unrolled<kRows>([&](auto row) {
          const Floats left = splat(a[first + row][depth]);
          unrolled<kVectors>([&](auto i) {
            sums[row * kVectors + i] = hn::MulAdd(left, right[i], sums[row * kVectors + i]);
          });
        });
      }
      unrolled<kRows * kVectors>(
          [&](auto i) { finish(first + i / kVectors, i % kVectors * kLanes, sums[i]); });
    });
  }
}

}  // namespace amx::AMX_BACKEND
