// The activation functions.
#pragma once

#include <numbers>
#include <utility>

#include "kernels/activation_tables.h"
#include "kernels/common/math.h"

namespace amx::AMX_BACKEND {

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

#if HWY_TARGET == HWY_AVX3
// Two registers hold a coefficient for every piece of the table, and one instruction picks from
// them.
template <size_t kDegree>
class TabulatedActivation {
 public:
  explicit TabulatedActivation(const TailTable<kDegree>& table)
      : pieces_per_unit_(splat(table.pieces_per_unit)), largest_(splat(table.last_piece)) {
    for (size_t i = 0; i < 2 * (kDegree + 1); ++i)
      coefficients_[i] = load(table.coefficients[i / 2] + i % 2 * kLanes);
  }

  HWY_INLINE Floats operator()(Floats x) const {
    const Floats size = hn::Min(hn::Abs(x), largest_);
    const Ints piece = hn::BitCast(kI32, hn::MulAdd(size, pieces_per_unit_, splat(kRoundingBias)));
    Floats tail = coefficient(0, piece);
    for (size_t i = 1; i <= kDegree; ++i) tail = hn::MulAdd(tail, size, coefficient(i, piece));
    return hn::NegMulAdd(size, tail, hn::Max(splat(0), x));  // In this order it keeps a NaN.
  }

 private:
  HWY_INLINE Floats coefficient(size_t i, Ints piece) const {
    return Floats{
        _mm512_permutex2var_ps(coefficients_[2 * i].raw, piece.raw, coefficients_[2 * i + 1].raw)};
  }

  Floats coefficients_[2 * (kDegree + 1)];
  Floats pieces_per_unit_;
  Floats largest_;
};
#endif

// An activation, made ready for many short loops.
class ActivationFunction {
 public:
  explicit ActivationFunction(Activation activation) : activation_(activation) {}

  // Calls visit(function), so that a loop need not choose for each vector. If `kCoarse`, the
  // results are only as exact as bf16 needs.
  template <bool kCoarse, class Visit>
  void apply(const Visit& visit) const {
#if HWY_TARGET == HWY_AVX3
    if (const auto* table = std::get<kCoarse ? 0 : 1>(tables_))
      return visit(TabulatedActivation(*table));
#else
    if (activation_ == Activation::kGelu) return visit([](Floats x) { return gelu(x); });
    if (activation_ == Activation::kSilu) return visit([](Floats x) { return silu(x); });
#endif
    visit([activation = activation_](Floats x) { return activate(activation, x); });
  }

 private:
  Activation activation_;
#if HWY_TARGET == HWY_AVX3
  std::pair<const TailTable<2>*, const TailTable<3>*> tables_{tail_table<2>(activation_),
                                                              tail_table<3>(activation_)};
#endif
};

}  // namespace amx::AMX_BACKEND
