#include "kernels/int4_rounding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "kernels/common/simd.h"

namespace amx {
namespace {

using namespace portable;

// The search runs in int16, on sixteenths of an int8 weight.
constexpr int kUnit = 16;
constexpr size_t kShorts = 2 * kLanes;
using Shorts = hn::Vec<decltype(kI16)>;
using Values = std::array<Shorts, kInt4GroupInputs / kShorts>;

constexpr int kLast = 15;  // of the codes, the scales and the shifts
// The best grid is a little narrower than its group, as that is finer for all but the extremes.
constexpr float kNarrowing = 0.97F;

struct Span {
  float low;
  float high;
};

Span span_of(const float* group) {
  Floats low = load(group);
  Floats high = low;
  for (size_t k = kLanes; k < kInt4GroupInputs; k += kLanes) {
    low = hn::Min(low, load(group + k));
    high = hn::Max(high, load(group + k));
  }
  return {hn::ReduceMin(kF32, low), hn::ReduceMax(kF32, high)};
}

// Every weight is within int8's range, and the widest group takes the largest scale.
float scale_of_row(std::span<const float> row) {
  float scale = std::numeric_limits<float>::min() * kUnit;
  for (size_t k = 0; k < row.size(); k += kInt4GroupInputs) {
    const auto [low, high] = span_of(&row[k]);
    scale = std::max({scale, high / kInt8Limit, -low / kInt8Limit,
                      (high - low) * (kNarrowing / (kLast * kLast))});
  }
  return scale;
}

// The 16 weights that a group's codes can stand for.
class Grid {
 public:
  explicit Grid(Int4Group group)
      : lowest_(splat(group.weight(0) * kUnit)),
        spacing_(splat(group.scale * kUnit)),
        half_spacing_(splat(group.scale * kUnit / 2)),
        reciprocal_(splat(kReciprocals[group.scale])) {}

  Shorts nearest_codes(Shorts values) const {
    return hn::Clamp(hn::MulHigh(values - (lowest_ - half_spacing_), reciprocal_), splat(0),
                     splat(kLast));
  }

  int32_t squared_error(const Values& values) const {
    Ints sums = hn::Zero(kI32);
    for (const Shorts part : values) {
      const Shorts error = part - lowest_ - nearest_codes(part) * spacing_;
      sums += hn::WidenMulPairwiseAdd(kI32, error, error);
    }
    return hn::ReduceSum(kI32, sums);
  }

 private:
  static Shorts splat(int value) { return hn::Set(kI16, static_cast<int16_t>(value)); }

  static constexpr auto kReciprocals = [] {
    std::array<int, kLast + 1> table{};
    for (int scale = 1; scale <= kLast; ++scale) table[scale] = (65536 / kUnit + scale / 2) / scale;
    return table;
  }();

  Shorts lowest_;
  Shorts spacing_;
  Shorts half_spacing_;
  Shorts reciprocal_;
};

// Tries the scales and shifts around those that would just cover `span`, which is in int8's units.
Int4Group best_group(const Values& values, Span span) {
  constexpr int kScales = 4;
  constexpr int kShifts = 4;
  const auto first_of = [](int count, float middle) {
    return std::clamp(static_cast<int>(middle + 1 - static_cast<float>(count) / 2), 0,
                      kLast + 1 - count);
  };
  // A shift cannot follow a group that lies far to one side of zero, so the scale must reach it.
  constexpr auto kReach = static_cast<float>(-Int4Group{}.weight(0));
  const float centre = std::clamp((span.low + span.high) / 2, -kReach, kReach);
  const float width = 2 * std::max(span.high - centre, centre - span.low);

  Int4Group best;
  int32_t least_error = std::numeric_limits<int32_t>::max();
  const int first_scale = first_of(kScales, width * (kNarrowing / kLast));
  for (int scale = first_scale; scale < first_scale + kScales; ++scale) {
    const int first_shift = first_of(
        kShifts, (centre + kReach + static_cast<float>(scale) / 2) / Int4Group::kShiftUnit);
    // Some of these always keep the grid within int8, as the smallest scale is at most 12.
    for (int shift = first_shift; shift < first_shift + kShifts; ++shift) {
      const Int4Group group{scale, shift};
      if (group.weight(0) < INT8_MIN || group.weight(kLast) > INT8_MAX) continue;
      const int32_t error = Grid(group).squared_error(values);
      best = error < least_error ? group : best;
      least_error = std::min(error, least_error);
    }
  }
  return best;
}

}  // namespace

float round_to_int4(std::span<const float> row, std::span<uint8_t> codes,
                    std::span<Int4Group> groups) {
  const float scale = scale_of_row(row);
  const float inverse = 1 / scale;
  for (size_t k = 0; k < row.size(); k += kInt4GroupInputs) {
    const auto rounded = [&](size_t i) {
      return hn::NearestInt(load(&row[k + i]) * splat(inverse * kUnit));
    };
    Values values;
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = hn::OrderedDemote2To(kI16, rounded(i * kShorts), rounded(i * kShorts + kLanes));
    }
    const auto [low, high] = span_of(&row[k]);
    const Int4Group group = best_group(values, {low * inverse, high * inverse});
    groups[k / kInt4GroupInputs] = group;

    constexpr hn::Rebind<uint8_t, decltype(kI16)> kCodes;
    for (size_t i = 0; i < values.size(); ++i) {
      hn::StoreU(hn::DemoteTo(kCodes, Grid(group).nearest_codes(values[i])), kCodes,
                 &codes[k + i * kShorts]);
    }
  }
  return scale;
}

}  // namespace amx
