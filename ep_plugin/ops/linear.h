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
  static constexpr Attribute kAttributes[] = {{"activation", AttributeType::kString, kOptional}};

  explicit Linear(const Attributes& attributes)
      : machine_(attributes.machine()), activation_(attributes.activation()) {}

  void compute(const Call& call) const {
    const PackedWeights weights = call.weights(kWeights);
    const auto x = call.matrix(kX, Call::kAny, weights.inputs);
    machine_->run(LinearJob{.x = x,
                            .weights = weights,
                            .bias = call.vector(kBias, weights.outputs).data(),
                            .activation = activation_,
                            .residual = call.matrix(kResidual, x.rows, weights.outputs),
                            .out = call.output_matrix(0, x.rows, weights.outputs)},
                  call.context());
  }

 private:
  std::shared_ptr<const Machine> machine_;
  Activation activation_;
};

}  // namespace amx
