// Packing the weights of a quantized graph, with no second rounding.
#pragma once

#include "kernels/packed_weights.h"

namespace amx {

// As pack_weights, for integers of at most 8 bits and a sign, times a scale for each row. Every
// back end multiplies by those very integers, unless a row's norm is near kWeightNormLimit or past
// it, which takes over 16,000 inputs.
void pack_codes(Matrix<const float> codes, std::span<const float> scales, const WeightShape& shape,
                std::span<std::byte> packed);

}  // namespace amx
