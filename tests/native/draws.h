// The sizes that the checks draw, and the errors that they allow.
#pragma once

#include "trial.h"

namespace amx::check {

// The relative deviation of a sum of products, from the rounding of both operands. Rounding to a
// step has a deviation of step / sqrt(12). bf16's step is 2^-8 to 2^-7 of a value, and int8's is
// 1/127 of a row's largest, which the rotation puts at three deviations or so. An
// int16 key has a step of 1/32,600 of its norm, which in a wide head is 11 times an element.
inline constexpr double kFp32Noise = 5e-7;
inline constexpr double kInt16Noise = 1.5e-4;
inline constexpr double kBf16Noise = 0.0024;
inline constexpr double kInt8Noise = 0.01;

// Large enough to show in the results, and to keep a short vector's norm from magnifying the noise.
inline constexpr float kEpsilon = 0.25;
inline constexpr size_t kBuckets = 9;

inline double gemm_noise(const Trial& trial) {
  return trial.format() == WeightFormat::kBf16 ? kBf16Noise : kInt8Noise;
}

// A cache holds 16 bits on every back end.
inline double attention_noise(const Trial& trial, const Plan& plan) {
  const std::string_view type = trial.isa().attention_as;
  return type == "bf16" ? kBf16Noise : type == "int16" || plan.cacheable ? kInt16Noise : kFp32Noise;
}

// Some trials have more tokens than a slab or an attention task takes, and narrow rows to pay for
// it.
struct Extent {
  size_t tokens;
  size_t most_channels;
};

inline Extent draw_extent(Trial& trial) {
  if (trial.seed() % 7 == 3) return {trial.between(770, 830), 36};
  return {trial.size(trial.toss() ? 20 : 110), 200};
}

inline Heads draw_heads(Trial& trial, size_t most_channels) {
  const size_t keys = trial.between(1, 2);
  return {keys * trial.between(1, 3), keys, 2 * trial.size(most_channels / 3)};
}

inline QkvSpec draw_qkv(Trial& trial, const Weights& weights, const Heads& heads, size_t tokens) {
  return {.weights = weights.packed,
          .bias = trial.vector_or_none(weights.plain.rows),
          .heads = heads,
          .query_norm = {trial.vector_or_none(heads.size), kEpsilon},
          .key_norm = {trial.vector_or_none(heads.size), kEpsilon},
          .rotary = trial.random_or_none(tokens, heads.size, std::sqrt(0.5))};
}

// In any order and with repeats, or none.
inline Guarded<int64_t> draw_query_rows(Trial& trial, size_t tokens) {
  return {trial.between(0, 2) == 0 ? trial.size(40) : 0, 1,
          [&] { return static_cast<int64_t>(trial.between(0, tokens - 1)); }};
}

}  // namespace amx::check
