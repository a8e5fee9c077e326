#pragma once

#include "ops/specs.h"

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
      : session_(attributes.session()), activation_(attributes.activation()) {}

  void compute(const Call& call) const {
    LinearSpec linear = read_linear(call, kWeights, kBias);
    linear.activation = activation_;
    const PackedWeights& weights = linear.weights;
    const auto x = call.matrix(kX, Call::kAny, weights.inputs);
    session_->run(LinearJob{.x = x,
                            .linear = linear,
                            .residual = call.matrix(kResidual, x.rows, weights.outputs),
                            .out = call.output_matrix(0, x.rows, weights.outputs)},
                  call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
  Activation activation_;
};

}  // namespace amx
