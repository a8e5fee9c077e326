#pragma once

#include "ops/operator.h"

namespace amx {

class RmsNorm {
 public:
  static constexpr const char* kName = "RmsNorm";
  enum Input : uint8_t { kX, kGain };
  static constexpr Port kInputs[] = {{"x"}, {"gain"}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr Attribute kAttributes[] = {{"epsilon", AttributeType::kFloat}};

  explicit RmsNorm(const Attributes& attributes)
      : session_(attributes.session()), epsilon_(attributes.magnitude("epsilon")) {}

  void compute(const Call& call) const {
    const auto x = call.matrix(kX);
    session_->run(NormJob{.x = x,
                          .norm = call.norm(kGain, x.columns, epsilon_),
                          .out = call.output_matrix(0, x.rows, x.columns)},
                  call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
  float epsilon_;
};

class LayerNorm {
 public:
  static constexpr const char* kName = "LayerNorm";
  enum Input : uint8_t { kX, kGain, kBias };
  static constexpr Port kInputs[] = {{"x"}, {"gain"}, {"bias", kFloat, kOptional}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr Attribute kAttributes[] = {{"epsilon", AttributeType::kFloat}};

  explicit LayerNorm(const Attributes& attributes)
      : session_(attributes.session()), epsilon_(attributes.magnitude("epsilon")) {}

  void compute(const Call& call) const {
    const auto x = call.matrix(kX);
    Norm norm = call.norm(kGain, x.columns, epsilon_);
    norm.centres = true;
    norm.bias = call.vector(kBias, x.columns).data();
    session_->run(NormJob{x, norm, call.output_matrix(0, x.rows, x.columns)}, call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
  float epsilon_;
};

}  // namespace amx
