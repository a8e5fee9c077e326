// Looks tokens up in the packed matrix of a tied vocabulary head, so that it is stored once.
#pragma once

#include "ops/operator.h"

namespace amx {

class Embedding {
 public:
  static constexpr const char* kName = "Embedding";
  enum Input : uint8_t { kTokens, kWeights };
  static constexpr Port kInputs[] = {{"tokens", kInt64}, {"weights", kPacked}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr auto kAttributes = kNoAttributes;

  explicit Embedding(const Attributes& /*attributes*/) {}

  static void compute(const Call& call) {
    const PackedWeights weights = call.weights(kWeights);
    const auto tokens = call.row_indices(kTokens, weights.outputs);
    const Matrix<float> out = call.output_matrix(0, tokens.size(), weights.inputs);
    for (size_t t = 0; t < tokens.size(); ++t) {
      unpack_row(weights, static_cast<size_t>(tokens[t]), out[t]);
    }
  }
};

}  // namespace amx
