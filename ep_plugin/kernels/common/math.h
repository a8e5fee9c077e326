// Exponentials, activations and norms.
#pragma once

#include <cmath>
#include <numbers>

#include "kernels/backend.h"
#include "kernels/common/simd.h"

namespace amx::AMX_BACKEND {

// Adding this to a float below 2^22 leaves its nearest integer in the low bits of the sum.
inline constexpr float kRoundingBias = 0x1.8p23F;

// 2^x for x in [-126, 126], to 2e-7, and exactly 1 at 0. bench/activation.cc has the table that
// this polynomial beat.
HWY_INLINE Floats exp2(Floats x) {
  const Floats biased = x + splat(kRoundingBias + 127);
  const Floats fraction = x - (biased - splat(kRoundingBias + 127));
  Floats power = splat(0.00132647272F);
  for (const float coefficient :
       {0.00967151281F, 0.0555073374F, 0.240222421F, 0.693146978F, 1.0F}) {
    power = hn::MulAdd(power, fraction, splat(coefficient));
  }
  return power * hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kI32, biased)));
}

// For x <= 0. Tiny results become zero: they add nothing, and denormal products are slow.
HWY_INLINE Floats exp2_decay(Floats x) { return hn::IfThenZeroElse(x < splat(-64), exp2(x)); }

// x * sigmoid(gate)
HWY_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Floats exponent = gate * splat(-std::numbers::log2e_v<float>);
  return x / (splat(1) + exp2(hn::Clamp(exponent, splat(-100), splat(100))));
}

HWY_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

HWY_INLINE Floats gelu_tanh(Floats x) {
  const Floats inner = x * hn::MulAdd(x * x, splat(0.044715F), splat(1));
  return times_sigmoid(x, inner * splat(1.5957691216F));  // 2 sqrt(2 / pi)
}

// erfc by Abramowitz and Stegun's formula 7.1.26, to 1.5e-7.
HWY_INLINE Floats gelu(Floats x) {
  const Floats z = hn::Abs(x) * splat(std::numbers::sqrt2_v<float> / 2);
  const Floats t = splat(1) / hn::MulAdd(z, splat(0.3275911F), splat(1));
  Floats series = splat(1.061405429F);
  for (const float coefficient : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::MulAdd(series, t, splat(coefficient));
  }
  const Floats erfc = series * t * exp2_decay(z * z * splat(-std::numbers::log2e_v<float>));
  const Floats tail = erfc * splat(0.5F);
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

HWY_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kRelu:
      return hn::IfThenZeroElse(x < splat(0), x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return gelu_tanh(x);
    case Activation::kSilu:
      return silu(x);
    default:
      return x;
  }
}

inline AMX_KERNEL float dot(const float* a, const float* b, size_t size) {
  // Four sums, since one would wait on its own latency.
  Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  const size_t bulk = round_down(size, 4 * kLanes);
  for (size_t k = 0; k < bulk; k += 4 * kLanes) {
    unrolled<4>([&](auto i) {
      sums[i] = hn::MulAdd(load(a + k + i * kLanes), load(b + k + i * kLanes), sums[i]);
    });
  }
  Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for_each_slot(size - bulk,
                [&](auto at) { sum = hn::MulAdd(at.load(a + bulk), at.load(b + bulk), sum); });
  return hn::ReduceSum(kF32, sum);
}

inline float inverse_rms(const float* x, size_t size, float epsilon) {
  return 1 / std::sqrt(dot(x, x, size) / static_cast<float>(size) + epsilon);
}

inline AMX_KERNEL void rms_norm(const float* x, size_t size, Norm norm, float* out) {
  const Floats factor = splat(inverse_rms(x, size, norm.epsilon));
  for_each_slot(size, [&](auto at) { at.store(at.load(x) * factor * at.load(norm.gain), out); });
}

}  // namespace amx::AMX_BACKEND
