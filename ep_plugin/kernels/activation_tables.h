// GELU, its tanh form and SiLU are each x F(x), where F is a symmetric distribution function. So
// each is max(x, 0) - |x| F(-|x|), and a table of that tail takes the place of an exponential.
#pragma once

#include <cstddef>

#include "kernels/backend.h"

namespace amx {

// A polynomial in |x| for each piece. Piece i lies around i / pieces_per_unit, and the last is
// zero.
template <size_t kDegree>
struct TailTable {
  static constexpr size_t kPieces = 32;

  alignas(kCacheLine) float coefficients[kDegree + 1][kPieces];  // from the highest power down
  float pieces_per_unit;
  float last_piece = (kPieces - 1) / pieces_per_unit;
};

// Of degree 2, to 1e-4, or of degree 3, to 3e-6. Null for any other activation.
template <size_t kDegree>
const TailTable<kDegree>* tail_table(Activation activation);

}  // namespace amx
