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

// 2^x for x <= 0, to 3e-6, and exactly zero for minus infinity.
HWY_INLINE Floats exp2_coarse(Floats x) {
#if HWY_TARGET == HWY_AVX3
  const Floats fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  Floats power = splat(0.0135341681F);
  for (const float coefficient : {0.0520114642F, 0.241442751F, 0.693003837F, 1.00000259F}) {
    power = hn::MulAdd(power, fraction, splat(coefficient));
  }
  return Floats{_mm512_scalef_ps(power.raw, x.raw)};
#else
  x = hn::Max(splat(-127), x);  // Its exponent's bits are then those of zero.
  const Floats biased = x + splat(kRoundingBias + 127);
  const Floats fraction = x - (biased - splat(kRoundingBias + 127));
  Floats power = splat(0.00957010206F);
  for (const float coefficient : {0.0559178632F, 0.240247448F, 0.693121814F, 0.999999261F}) {
    power = hn::MulAdd(power, fraction, splat(coefficient));
  }
  return power * hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kI32, biased)));
#endif
}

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

// max(x, 0) - |x| Phi(-|x|), to 1e-6. The logarithm of that tail is nearly a parabola, so a short
// polynomial fits it, and there is no division.
HWY_INLINE Floats gelu(Floats x) {
  const Floats size = hn::Min(splat(6), hn::Abs(x));
  Floats logarithm = splat(3.11675478e-05F);
  for (const float coefficient : {-0.000748381517F, 0.00799869483F, -0.0532627272F, -0.458901064F,
                                  -1.15115241F, -0.999998865F}) {
    logarithm = hn::MulAdd(logarithm, size, splat(coefficient));
  }
  return hn::NegMulAdd(size, exp2_coarse(logarithm), hn::IfThenZeroElse(x < splat(0), x));
}

// Near zero the series, since the other form would lose the small result in its subtraction.
HWY_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats series = hn::MulAdd(square, splat(2.0F / 15), splat(-1.0F / 3));
  return hn::IfThenElse(square > splat(0.01F), times_sigmoid(splat(2), x + x) - splat(1),
                        hn::MulAdd(x * square, series, x));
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
    case Activation::kTanh:
      return tanh(x);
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

// The mean is taken off before the squares are summed, as it may be far larger than the deviation.
inline AMX_KERNEL void layer_norm(const float* x, size_t size, Norm norm, const float* bias,
                                  float* out) {
  Floats sum = splat(0);
  for_each_slot(size, [&](auto at) { sum += at.load(x); });
  const Floats mean = splat(hn::ReduceSum(kF32, sum) / static_cast<float>(size));
  for_each_slot(size, [&](auto at) { at.store(at.load(x) - mean, out); });
  const Floats factor = splat(inverse_rms(out, size, norm.epsilon));
  for_each_slot(size, [&](auto at) {
    const Floats shift = bias != nullptr ? at.load(bias) : splat(0);
    at.store(hn::MulAdd(at.load(out) * factor, at.load(norm.gain), shift), out);
  });
}

}  // namespace amx::AMX_BACKEND
