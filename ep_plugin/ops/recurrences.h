#pragma once

#include "ops/recurrent_layers.h"

namespace amx {

// The two operators differ only in their schemas.
template <Recurrence kKind>
class RecurrentOperator {
 public:
  enum Input : uint8_t { kX, kPlan, kTaps };
  static constexpr Port kOutputs[] = {{"y"}};

  explicit RecurrentOperator(const Attributes& attributes)
      : session_(attributes.session()), layer_(attributes, kKind, 1) {}

  void compute(const Call& call) const {
    const size_t tokens = call.matrix(kX).rows;
    const PlanTensor plan = PlanTensor::read(call.vector<int32_t>(kPlan), tokens);
    const RecurrenceSpec spec = layer_.spec(0, call, kTaps, plan);
    const auto x = call.matrix(kX, tokens, spec.shape.projected());
    const auto out = call.output_matrix(0, tokens, spec.shape.outputs());
    layer_.follow(plan, [&](const Plan& followed) {
      session_->run(RecurrenceJob{x, spec, followed, out}, call.context());
    });
  }

 private:
  std::shared_ptr<const SessionState> session_;
  RecurrentLayers layer_;
};

class ShortConvolution : public RecurrentOperator<Recurrence::kShortConvolution> {
 public:
  static constexpr const char* kName = "ShortConvolution";
  static constexpr Port kInputs[] = {{"x"}, {"plan", kInt32}, {"taps"}};
  static constexpr Attribute kAttributes[] = {{"kernel_size", AttributeType::kInt},
                                              {"channels", AttributeType::kInt}};

  using RecurrentOperator::RecurrentOperator;
};

class GatedDeltaRule : public RecurrentOperator<Recurrence::kGatedDeltaRule> {
 public:
  static constexpr const char* kName = "GatedDeltaRule";
  static constexpr Port kInputs[] = {{"x"},     {"plan", kInt32}, {"taps"},
                                     {"rates"}, {"step_bias"},    {"gain"}};
  static constexpr Attribute kAttributes[] = {
      {"kernel_size", AttributeType::kInt}, {"key_heads", AttributeType::kInt},
      {"value_heads", AttributeType::kInt}, {"key_dim", AttributeType::kInt},
      {"value_dim", AttributeType::kInt},   {"epsilon", AttributeType::kFloat}};

  using RecurrentOperator::RecurrentOperator;
};

}  // namespace amx
