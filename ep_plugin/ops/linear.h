#pragma once

#include "ops/operator.h"

namespace amx {

class Linear {
 public:
  static constexpr const char* kName = "Linear";
  enum Input : uint8_t { kX, kWeights, kBias, kResidual };
  static constexpr Port kInputs[] = {
      {"x"}, {"weights", kPacked}, {"bias", kFloat, kOptional}, {"residual", kFloat, kOptional}};
  static constexpr Port kOutputs[] = {{"y"}};

  explicit Linear(const Attributes& attributes) : machine_(attributes.machine()) {}

  void compute(const Call& call) const {
    const PackedWeights weights = call.weights(kWeights);
    const auto x = call.matrix(kX, Call::kAny, weights.inputs);
    machine_.run(LinearJob{.x = x,
                           .weights = weights,
                           .bias = call.vector(kBias, weights.outputs).data(),
                           .residual = call.matrix(kResidual, x.rows, weights.outputs),
                           .out = call.output_matrix(0, x.rows, weights.outputs)},
                 call.context());
  }

 private:
  Machine machine_;
};

}  // namespace amx
