#include "kernels/activation_tables.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace amx {
namespace {

using std::numbers::pi;

double silu_tail(double x) { return 1 / (1 + std::exp(x)); }
double gelu_tail(double x) { return std::erfc(x / std::numbers::sqrt2) / 2; }
double gelu_tanh_tail(double x) {
  return silu_tail(2 * std::sqrt(2 / pi) * (x + 0.044715 * x * x * x));
}

// Lagrange's polynomial through Chebyshev's nodes, from the lowest power up.
template <size_t kTerms>
std::array<double, kTerms> interpolate(double (*function)(double), double low, double high) {
  const auto node = [&](size_t i) {
    return std::lerp(low, high, (1 + std::cos((static_cast<double>(i) + 0.5) * pi / kTerms)) / 2);
  };
  std::array<double, kTerms> sum{};
  for (size_t i = 0; i < kTerms; ++i) {
    std::array<double, kTerms> basis{function(node(i))};
    for (size_t j = 0; j < kTerms; ++j) {
      for (size_t power = kTerms; j != i && power-- > 0;) {
        const double lower = power > 0 ? basis[power - 1] : 0;
        basis[power] = (lower - node(j) * basis[power]) / (node(i) - node(j));
      }
    }
    for (size_t power = 0; power < kTerms; ++power) sum[power] += basis[power];
  }
  return sum;
}

template <size_t kDegree>
TailTable<kDegree> tabulate(double (*tail)(double), float pieces_per_unit) {
  TailTable<kDegree> table{.coefficients = {}, .pieces_per_unit = pieces_per_unit};
  for (size_t piece = 0; piece + 1 < table.kPieces; ++piece) {
    const auto middle = static_cast<double>(piece);
    const auto terms = interpolate<kDegree + 1>(tail, std::max(0.0, middle - 0.5) / pieces_per_unit,
                                                (middle + 0.5) / pieces_per_unit);
    for (size_t power = 0; power <= kDegree; ++power)
      table.coefficients[kDegree - power][piece] = static_cast<float>(terms[power]);
  }
  return table;
}

}  // namespace

template <size_t kDegree>
const TailTable<kDegree>* tail_table(Activation activation) {
  static const std::array kTables = {tabulate<kDegree>(gelu_tail, 5.5F),
                                     tabulate<kDegree>(gelu_tanh_tail, 5.5F),
                                     tabulate<kDegree>(silu_tail, 2)};
  return activation == Activation::kGelu       ? &kTables[0]
         : activation == Activation::kGeluTanh ? &kTables[1]
         : activation == Activation::kSilu     ? &kTables[2]
                                               : nullptr;
}

template const TailTable<2>* tail_table(Activation);
template const TailTable<3>* tail_table(Activation);

}  // namespace amx
