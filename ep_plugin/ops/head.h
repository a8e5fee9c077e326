#pragma once

#include "ops/operator.h"

namespace amx {

class Head {
 public:
  static constexpr const char* kName = "Head";
  enum Input : uint8_t { kX, kWeights, kBias };
  static constexpr Port kInputs[] = {{"x"}, {"weights"}, {"bias", kFloat, kOptional}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr Attribute kAttributes[] = {{"activation", AttributeType::kString, kOptional}};

  explicit Head(const Attributes& attributes)
      : session_(attributes.session()), activation_(attributes.activation()) {}

  void compute(const Call& call) const {
    const auto x = call.matrix(kX);
    const auto weights = call.matrix(kWeights, Call::kAny, x.columns);
    session_->run(HeadJob{.x = x,
                          .weights = weights,
                          .bias = call.vector(kBias, weights.rows).data(),
                          .activation = activation_,
                          .out = call.output_matrix(0, x.rows, weights.rows)},
                  call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
  Activation activation_;
};

}  // namespace amx
