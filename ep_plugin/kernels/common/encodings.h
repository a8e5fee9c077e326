// How a row of activations becomes a matrix operand. A row is cut into steps that match the
// weights' steps; a step's pieces of neighbouring rows lie together, as a tile load wants them.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/common/math.h"
#include "kernels/common/simd.h"
#include "kernels/packed_weights.h"

namespace amx::AMX_BACKEND {

// A true product is (sum - offset) * scale.
struct RowScale {
  float scale = 1;
  int32_t offset = 0;
};

inline float largest_magnitude(const float* row, size_t depth) {
  Floats low = splat(0);
  // The floor keeps the reciprocal finite.
  Floats high = splat(0x1p-100F);
  for (size_t k = 0; k < depth; k += kLanes) {
    low = hn::Min(low, load(row + k));
    high = hn::Max(high, load(row + k));
  }
  return hn::ReduceMax(kF32, hn::Max(high, hn::Neg(low)));
}

// Scales the row to [-1, 1], where squares neither overflow nor vanish. Returns the old peak.
inline float normalise_peak(float* row, size_t depth) {
  const float peak = largest_magnitude(row, depth);
  const Floats inverse = splat(1 / peak);
  for (size_t k = 0; k < depth; k += kLanes) store(load(row + k) * inverse, row + k);
  return peak;
}

HWY_INLINE auto round_to_int16(const float* from, Floats factor) {
  const auto rounded = [&](const float* part) {
    return hn::BitCast(kI16, hn::MulAdd(load(part), factor, splat(kRoundingBias)));
  };
  return hn::ConcatEven(kI16, rounded(from + kLanes), rounded(from));
}

// The upper 16 bits of each lane are then its nearest bf16.
HWY_INLINE auto round_to_bf16(Floats x) {
  return hn::BitCast(kU16, hn::BitCast(kU32, x) + hn::Set(kU32, 0x8000));
}

// Every encoding has:
//   kStepInputs, kStepBytes   the size of one row's piece of a step
//   kElementwise              whether part of a row can be encoded without seeing the rest
//   encode(row, depth, out, stride)   spoils `row`; the pieces go `stride` bytes apart
template <class Element, size_t kInputs>
struct EncodingOf {
  static constexpr size_t kStepInputs = kInputs;
  static constexpr size_t kStepBytes = kInputs * sizeof(Element);

 protected:
  // convert(from) makes one vector of elements.
  template <class Convert>
  static HWY_INLINE void write(const float* row, size_t depth, std::byte* out, size_t stride,
                               const Convert& convert) {
    for (const float* step = row; step < row + depth; step += kStepInputs, out += stride) {
      for (size_t i = 0; i < kStepInputs; i += kVectorBytes / sizeof(Element)) {
        store_bytes(convert(step + i), out + i * sizeof(Element));
      }
    }
  }
};

struct Fp32Encoding : EncodingOf<float, 32> {
  static constexpr bool kElementwise = true;

  static HWY_FLATTEN RowScale encode(const float* row, size_t depth, std::byte* out,
                                     size_t stride) {
    write(row, depth, out, stride, [](const float* from) { return load(from); });
    return {};
  }
};

struct Bf16Encoding : EncodingOf<uint16_t, 32> {
  static constexpr bool kElementwise = true;

  static HWY_FLATTEN RowScale encode(const float* row, size_t depth, std::byte* out,
                                     size_t stride) {
    write(row, depth, out, stride, [](const float* from) {
      return hn::ConcatOdd(kU16, round_to_bf16(load(from + kLanes)), round_to_bf16(load(from)));
    });
    return {};
  }
};

// Scaled by the row's norm, so that no sum overflows: see kActivationNormLimit.
struct Int16Encoding : EncodingOf<int16_t, 32> {
  static constexpr bool kElementwise = false;

  static AMX_KERNEL RowScale encode(float* row, size_t depth, std::byte* out, size_t stride) {
    const float peak = normalise_peak(row, depth);
    const float norm = std::sqrt(dot(row, row, depth));
    const float factor = std::min(kInt16Limit, kActivationNormLimit / norm);
    // A row that is not finite gives NaN through its scale; its integers must still be in range.
    if (std::isnan(norm)) std::fill_n(row, depth, 0.0F);
    write(row, depth, out, stride,
          [&](const float* from) { return round_to_int16(from, splat(factor)); });
    return {std::isnan(norm) ? norm : peak / factor};
  }
};

// The offset undoes `kWeightBias`, for instructions that need the weights unsigned.
template <int32_t kWeightBias>
struct Int8Encoding : EncodingOf<int8_t, 64> {
  static constexpr bool kElementwise = false;

  static AMX_KERNEL RowScale encode(const float* row, size_t depth, std::byte* out, size_t stride) {
    const float scale = largest_magnitude(row, depth) / kInt8Limit;
    const Floats factor = splat(1 / scale);
    Ints sum = hn::Zero(kI32);
    write(row, depth, out, stride, [&](const float* from) {
      const auto low = round_to_int16(from, factor);
      const auto high = round_to_int16(from + 2 * kLanes, factor);
      if constexpr (kWeightBias != 0) sum += hn::SumsOf2(low + high);
      return hn::ConcatEven(kI8, hn::BitCast(kI8, high), hn::BitCast(kI8, low));
    });
    // The rotation has carried any NaN or infinity to the last channel; keep it in the result.
    return {scale + 0 * row[depth - 1], kWeightBias * hn::ReduceSum(kI32, sum)};
  }
};

}  // namespace amx::AMX_BACKEND
