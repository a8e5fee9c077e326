// How a row of activations becomes a matrix operand. A row is cut into steps that match the
// weights' steps; a step's pieces of neighbouring rows lie together, as a tile load wants them.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <limits>

#include "kernels/common/math.h"
#include "kernels/common/simd.h"
#include "kernels/packed_weights.h"

namespace amx::AMX_BACKEND {

// A true product is (sum - offset) * scale.
struct RowScale {
  float scale = 1;
  int32_t offset = 0;
};

struct Extent {
  float peak;     // the largest magnitude
  float squares;  // their sum
};

// `depth` is a whole number of steps.
HWY_INLINE Extent extent_of(const float* row, size_t depth) {
  // Two of each, since one would wait on its own latency. The floor keeps the reciprocal finite.
  Floats peaks[2] = {splat(0x1p-100F), splat(0)};
  Floats squares[2] = {splat(0), splat(0)};
  for (size_t k = 0; k < depth; k += 2 * kLanes) {
    unrolled<2>([&](auto i) {
      const Floats x = load(row + k + i * kLanes);
      peaks[i] = hn::Max(peaks[i], hn::Abs(x));
      squares[i] = hn::MulAdd(x, x, squares[i]);
    });
  }
  return {hn::ReduceMax(kF32, hn::Max(peaks[0], peaks[1])),
          hn::ReduceSum(kF32, squares[0] + squares[1])};
}

HWY_INLINE auto round_to_int16(const float* from, Floats factor) {
  const auto rounded = [&](const float* part) {
    return hn::BitCast(kI16, hn::MulAdd(load(part), factor, splat(kRoundingBias)));
  };
  return hn::ConcatEven(kI16, rounded(from + kLanes), rounded(from));
}

// The upper 16 bits of each lane are then its nearest bf16. Rounding a NaN could carry into its
// sign, and leave a zero.
HWY_INLINE auto round_to_bf16(Floats x) {
  const auto rounded = hn::BitCast(kU32, x) + hn::Set(kU32, 0x8000);
  const auto is_number = hn::RebindMask(kU32, hn::Eq(x, x));
  return hn::BitCast(kU16, hn::IfThenElse(is_number, rounded, hn::Set(kU32, 0x7fc00000)));
}

template <class Encoding>
concept RowEncoding = requires(float* row, size_t depth, std::byte* out, size_t stride) {
  // The size of one row's piece of a step.
  { Encoding::kStepInputs } -> std::convertible_to<size_t>;
  { Encoding::kStepBytes } -> std::convertible_to<size_t>;
  // Whether part of a row can be encoded without seeing the rest.
  { Encoding::kElementwise } -> std::convertible_to<bool>;
  // It may overwrite `row`. The pieces go `stride` bytes apart.
  { Encoding::encode(row, depth, out, stride) } -> std::same_as<RowScale>;
};

template <class Element, size_t kInputs>
struct EncodingOf {
  static constexpr size_t kStepInputs = kInputs;
  static constexpr size_t kStepBytes = kInputs * sizeof(Element);

 protected:
  // convert(from) makes one vector of elements.
  template <class Convert>
  static void write(const float* row, size_t depth, std::byte* out, size_t stride,
                    const Convert& convert) {
    for (const float* step = row; step < row + depth; step += kStepInputs, out += stride) {
      prefetch(out + kStepBytes);  // where the next row goes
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
    return encode(row, depth, out, stride, [](auto /*words*/) {});
  }

 protected:
  // Shows each vector of words to `inspect` as it is written.
  static RowScale encode(float* row, size_t depth, std::byte* out, size_t stride,
                         const auto& inspect) {
    Extent extent = extent_of(row, depth);
    // Far from 1, squares would overflow or vanish.
    const float unit = extent.peak > 0x1p-30F && extent.peak < 0x1p30F ? 1 : extent.peak;
    if (unit != 1) {
      for (size_t k = 0; k < depth; k += kLanes) store(load(row + k) * splat(1 / unit), row + k);
      extent = extent_of(row, depth);
    }
    const float norm = std::sqrt(extent.squares);
    // A row that is not finite gives NaN through its scale; its integers must still be in range.
    const bool finite = std::isfinite(norm);
    if (!finite) std::fill_n(row, depth, 0.0F);
    const float factor =
        finite ? std::min(kInt16Limit / extent.peak, kActivationNormLimit / norm) : 0;
    write(row, depth, out, stride, [&](const float* from) {
      const auto words = round_to_int16(from, splat(factor));
      inspect(words);
      return words;
    });
    return {finite ? unit / factor : std::numeric_limits<float>::quiet_NaN()};
  }
};

// The offset undoes `kWeightBias`, for instructions that need the weights unsigned.
template <int32_t kWeightBias>
struct Int8Encoding : EncodingOf<int8_t, 64> {
  static constexpr bool kElementwise = false;

  static AMX_KERNEL RowScale encode(const float* row, size_t depth, std::byte* out, size_t stride) {
    const float scale = extent_of(row, depth).peak / kInt8Limit;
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
