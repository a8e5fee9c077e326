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

struct Int16Fit {
  float factor;  // that the row, as it is now, is to be multiplied by
  float scale;   // that gives back the row as it was
  float norm;    // of that
};

// As large as it can be, with no element past `largest` and no norm past `norm_limit`. It may
// overwrite the row.
HWY_INLINE Int16Fit fit_to_int16(float* row, size_t depth, float largest, float norm_limit) {
  Extent extent = extent_of(row, depth);
  // Far from 1, squares would overflow or vanish.
  const float unit = extent.peak > 0x1p-30F && extent.peak < 0x1p30F ? 1 : extent.peak;
  if (unit != 1) [[unlikely]] {
    for (size_t k = 0; k < depth; k += kLanes) store(load(row + k) * splat(1 / unit), row + k);
    extent = extent_of(row, depth);
  }
  const float norm = std::sqrt(extent.squares);
  if (!std::isfinite(norm)) [[unlikely]] {
    // It gives NaN through its scale, and its integers must still be in range.
    std::fill_n(row, depth, 0.0F);
    return {0, std::numeric_limits<float>::quiet_NaN(), norm};
  }
  const float factor = std::min(largest / extent.peak, norm_limit / norm);
  return {factor, unit / factor, unit * norm};
}

// The lanes of `first` and then those of `second`, as int16.
HWY_INLINE auto round_to_int16(Floats first, Floats second, Floats factor) {
  const auto rounded = [&](Floats x) {
    return hn::BitCast(kI16, hn::MulAdd(x, factor, splat(kRoundingBias)));
  };
  return hn::ConcatEven(kI16, rounded(second), rounded(first));
}

HWY_INLINE auto round_to_int16(const float* from, Floats factor) {
  return round_to_int16(load(from), load(from + kLanes), factor);
}

// The same in bf16. Rounding a NaN with all its low bits set would carry into its sign, and leave a
// zero. Only a caller's data can hold one: a NaN that bf16 operands have made has those bits clear.
template <bool kAnyNan = true>
HWY_INLINE auto round_to_bf16(Floats first, Floats second) {
  const auto rounded = [](Floats x) {
    const auto bits = hn::BitCast(kU32, x);
    const auto sum = bits + hn::Set(kU32, 0x8000);
    return hn::BitCast(kU16,
                       kAnyNan ? hn::IfThenElse(hn::RebindMask(kU32, x == x), sum, bits) : sum);
  };
  return hn::ConcatOdd(kU16, rounded(second), rounded(first));
}

template <class Encoding>
concept RowEncoding = requires(float* row, size_t depth, std::byte* out, size_t stride) {
  // The size of one row's piece of a step.
  { Encoding::kStepInputs } -> std::convertible_to<size_t>;
  { Encoding::kStepBytes } -> std::convertible_to<size_t>;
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
      prefetch_to_write(out + kStepBytes);  // where the next row goes
      for (size_t i = 0; i < kStepInputs; i += kVectorBytes / sizeof(Element)) {
        store_bytes(convert(step + i), out + i * sizeof(Element));
      }
    }
  }
};

struct Fp32Encoding : EncodingOf<float, 32> {
  static HWY_FLATTEN RowScale encode(const float* row, size_t depth, std::byte* out,
                                     size_t stride) {
    write(row, depth, out, stride, [](const float* from) { return load(from); });
    return {};
  }
};

struct Bf16Encoding : EncodingOf<uint16_t, 32> {
  static HWY_FLATTEN RowScale encode(const float* row, size_t depth, std::byte* out,
                                     size_t stride) {
    write(row, depth, out, stride,
          [](const float* from) { return round_to_bf16(load(from), load(from + kLanes)); });
    return {};
  }
};

// Scaled by the row's norm, so that no sum overflows: see kActivationNormLimit.
struct Int16Encoding : EncodingOf<int16_t, 32> {
  static AMX_KERNEL RowScale encode(float* row, size_t depth, std::byte* out, size_t stride) {
    return encode(row, depth, out, stride, [](auto /*words*/) {});
  }

 protected:
  // Shows each vector of words to `inspect` as it is written.
  static RowScale encode(float* row, size_t depth, std::byte* out, size_t stride,
                         const auto& inspect) {
    const Int16Fit fit = fit_to_int16(row, depth, kInt16Limit, kActivationNormLimit);
    write(row, depth, out, stride, [&](const float* from) {
      const auto words = round_to_int16(from, splat(fit.factor));
      inspect(words);
      return words;
    });
    return {fit.scale};
  }
};

// The offset undoes `kWeightBias`, for instructions that need the weights unsigned.
template <int32_t kWeightBias>
struct Int8Encoding : EncodingOf<int8_t, 64> {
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
