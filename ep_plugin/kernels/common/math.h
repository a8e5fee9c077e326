// Exponentials and norms.
#pragma once

#include <cmath>

#include "kernels/backend.h"
#include "kernels/common/simd.h"

namespace amx::AMX_BACKEND {

// Adding this to a float below 2^22 leaves its nearest integer in the low bits of the sum.
inline constexpr float kRoundingBias = 0x1.8p23F;

// 2^x for x in [-126, 126], to 2e-7, and exactly 1 at 0.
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

// For x up to 126. Tiny results become zero: they add nothing, and denormal products are slow.
HWY_INLINE Floats exp2_decay(Floats x) { return hn::IfThenZeroElse(x < splat(-64), exp2(x)); }

// 2^x for x up to 126, and exactly zero for minus infinity. To 3e-6 or, if it is for bf16, to 1e-4.
template <bool kForBf16 = false>
HWY_INLINE Floats exp2_coarse(Floats x) {
#if HWY_TARGET == HWY_AVX3
  const Floats fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  if constexpr (kForBf16) {
    Floats power = splat(0.0780245227F);
    for (const float coefficient : {0.226067155F, 0.695833540F, 0.999925219F})
      power = hn::MulAdd(power, fraction, splat(coefficient));
    return hn::MulByFloorPow2(power, x);
  }
  Floats power = splat(0.0135341681F);
  for (const float coefficient : {0.0520114642F, 0.241442751F, 0.693003837F, 1.00000259F}) {
    power = hn::MulAdd(power, fraction, splat(coefficient));
  }
  return hn::MulByFloorPow2(power, x);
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

inline AMX_KERNEL float dot(const float* a, const float* b, size_t size) {
  return sum_over(size,
                  [=](auto at, Floats sum) { return hn::MulAdd(at.load(a), at.load(b), sum); });
}

// What a norm takes off a row, and what it then multiplies by.
struct Moments {
  float mean = 0;
  float factor = 1;

  // The mean comes first, as it may be far larger than the deviation.
  void find_mean(const float* x, size_t size) {
    mean = sum_over(size, [=](auto at, Floats sum) { return sum + at.load(x); }) /
           static_cast<float>(size);
  }
  void find_factor(const float* x, size_t size, float epsilon) {
    const float squares = sum_over(size, [x, centre = splat(mean)](auto at, Floats sum) {
      const Floats centred = at.only(at.load(x) - centre);
      return hn::MulAdd(centred, centred, sum);
    });
    factor = 1 / std::sqrt(squares / static_cast<float>(size) + epsilon);
  }
};

HWY_INLINE Floats normed(auto at, const float* x, const Norm& norm, const Moments& moments) {
  const Floats unit = (at.load(x) - splat(moments.mean)) * splat(moments.factor);
  const Floats gain = at.load(norm.gain);
  return norm.bias != nullptr ? hn::MulAdd(unit, gain, at.load(norm.bias)) : unit * gain;
}

// Calls visit(slot, values) along the normed row.
template <class Visit>
inline void for_each_normed(const float* x, size_t size, const Norm norm, const Moments moments,
                            const Visit& visit) {
  for_each_slot(size, [&](auto at) { visit(at, normed(at, x, norm, moments)); });
}

}  // namespace amx::AMX_BACKEND
