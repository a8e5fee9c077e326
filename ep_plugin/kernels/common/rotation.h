// The fixed rotation that int8 weights and their activations both go through. It leaves dot
// products unchanged and spreads outliers over all channels, so that one scale serves a whole row.
// It is part of the stored format.
#pragma once

#include <array>
#include <bit>
#include <cmath>

#include "kernels/common/simd.h"

namespace amx::AMX_BACKEND {

// Pseudo-random signs. Without them a constant row would become a single spike.
inline constexpr auto kRotationSigns = [] {
  std::array<float, 1024> signs{};
  uint32_t state = 1;
  for (float& sign : signs) {
    state = state * 1664525U + 1013904223U;
    sign = state >> 31 != 0 ? -1 : 1;
  }
  return signs;
}();

// Signs, then the Walsh-Hadamard transform. `size` is a power of two, 64 or more.
inline AMX_KERNEL void hadamard(float* row, size_t size) {
  const Floats unit = splat(1 / std::sqrt(static_cast<float>(size)));
  const Ints lane = hn::Iota(kI32, 0);
  for (size_t k = 0; k < size; k += kLanes) {
    Floats x = load(row + k) * load(&kRotationSigns[k % kRotationSigns.size()]) * unit;
    unrolled<std::countr_zero(kLanes)>([&](auto level) {
      const Ints bit = hn::Set(kI32, 1 << level);
      const Floats sign =
          hn::IfThenElse(hn::RebindMask(kF32, hn::TestBit(lane, bit)), splat(-1), splat(1));
      x = hn::MulAdd(x, sign, hn::TableLookupLanes(x, hn::IndicesFromVec(kF32, lane ^ bit)));
    });
    store(x, row + k);
  }
  for (size_t span = kLanes; span < size; span *= 2) {
    for (float* pair = row; pair < row + size; pair += 2 * span) {
      for (float* low = pair; low < pair + span; low += kLanes) {
        const Floats a = load(low);
        const Floats b = load(low + span);
        store(a + b, low);
        store(a - b, low + span);
      }
    }
  }
}

// `size` is a multiple of 64. Unless it is a power of two, two transforms overlap to cover it.
inline void rotate(float* row, size_t size) {
  const size_t window = std::bit_floor(size);
  hadamard(row, window);
  if (window < size) hadamard(row + size - window, window);
}

}  // namespace amx::AMX_BACKEND
