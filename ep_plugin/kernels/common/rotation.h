// The fixed rotation that integer weights and their activations both go through. It leaves dot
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

// The transform's levels within one vector.
inline Floats mix_lanes(Floats x) {
  const Ints lane = hn::Iota(kI32, 0);
  unrolled<std::countr_zero(kLanes)>([&](auto level) {
    const Ints bit = hn::Set(kI32, 1 << level);
    const Floats sign =
        hn::IfThenElse(hn::RebindMask(kF32, hn::TestBit(lane, bit)), splat(-1), splat(1));
    x = hn::MulAdd(x, sign, hn::TableLookupLanes(x, hn::IndicesFromVec(kF32, lane ^ bit)));
  });
  return x;
}

// kLevels levels, from `span` up, in one pass. source(k) is the vector to use for row[k].
template <size_t kLevels, class Source>
inline void mix_vectors(float* row, size_t size, size_t span, const Source& source) {
  constexpr size_t kCount = size_t{1} << kLevels;
  for (size_t group = 0; group < size; group += kCount * span) {
    for (size_t k = group; k < group + span; k += kLanes) {
      Floats x[kCount];
      unrolled<kCount>([&](auto i) { x[i] = source(k + i * span); });
      unrolled<kLevels * kCount>([&](auto n) {
        constexpr size_t kLow = n % kCount;
        constexpr size_t kHigh = kLow | size_t{1} << n / kCount;
        if constexpr (kLow != kHigh) {
          const Floats difference = x[kLow] - x[kHigh];
          x[kLow] += x[kHigh];
          x[kHigh] = difference;
        }
      });
      unrolled<kCount>([&](auto i) { store(x[i], row + k + i * span); });
    }
  }
}

// Signs, then the Walsh-Hadamard transform. `size` is a power of two, 64 or more.
inline AMX_KERNEL void hadamard(float* row, size_t size) {
  const Floats unit = splat(1 / std::sqrt(static_cast<float>(size)));
  mix_vectors<2>(row, size, kLanes, [&](size_t k) {
    return mix_lanes(load(row + k) * load(&kRotationSigns[k % kRotationSigns.size()]) * unit);
  });
  const auto as_it_is = [=](size_t k) { return load(row + k); };
  size_t span = 4 * kLanes;
  for (; 4 * span <= size; span *= 4) mix_vectors<2>(row, size, span, as_it_is);
  if (span < size) mix_vectors<1>(row, size, span, as_it_is);
}

// `size` is a multiple of 64. Unless it is a power of two, two transforms overlap to cover it.
inline void rotate(float* row, size_t size) {
  const size_t window = std::bit_floor(size);
  hadamard(row, window);
  if (window < size) hadamard(row + size - window, window);
}

// The Walsh-Hadamard transform is its own inverse, so only the signs must change sides.
inline void rotate_back(float* row, size_t size) {
  const size_t window = std::bit_floor(size);
  const auto undo = [=](float* part) {
    const auto flip_signs = [=] {
      for (size_t k = 0; k < window; ++k) part[k] *= kRotationSigns[k % kRotationSigns.size()];
    };
    flip_signs();
    hadamard(part, window);
    flip_signs();
  };
  if (window < size) undo(row + size - window);
  undo(row);
}

}  // namespace amx::AMX_BACKEND
