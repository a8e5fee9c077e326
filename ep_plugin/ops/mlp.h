#pragma once

#include "ops/specs.h"

namespace amx {

class Mlp {
 public:
  static constexpr const char* kName = "Mlp";
  enum Input : uint8_t { kX, kUp, kDown, kGain, kUpBias, kDownBias, kResidual };
  static constexpr Port kInputs[] = {{"x"},
                                     {"up", kPacked},
                                     {"down", kPacked},
                                     {"gain", kFloat, kOptional},
                                     {"up_bias", kFloat, kOptional},
                                     {"down_bias", kFloat, kOptional},
                                     {"residual", kFloat, kOptional}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr Attribute kAttributes[] = {{"activation", AttributeType::kString, kOptional},
                                              {"epsilon", AttributeType::kFloat, kOptional}};

  explicit Mlp(const Attributes& attributes)
      : session_(attributes.session()),
        activation_(attributes.activation()),
        epsilon_(attributes.epsilon()) {}

  void compute(const Call& call) const {
    const MlpSpec mlp = read_mlp(call, {kUp, kUpBias, kDown, kDownBias}, activation_);
    const auto x = call.matrix(kX, Call::kAny, mlp.up.weights.inputs);
    const size_t outputs = mlp.down.weights.outputs;
    session_->run(MlpJob{.x = x,
                         .norm = call.norm(kGain, x.columns, epsilon_),
                         .mlp = mlp,
                         .residual = call.matrix(kResidual, x.rows, outputs),
                         .out = call.output_matrix(0, x.rows, outputs)},
                  call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
  Activation activation_;
  std::optional<float> epsilon_;
};

// The one form of Mlp that graphs of version 1 have.
class GatedMlp {
 public:
  static constexpr const char* kName = "GatedMlp";
  enum Input : uint8_t { kX, kGain, kGateUp, kDown };
  static constexpr Port kInputs[] = {{"x"}, {"gain"}, {"gate_up", kPacked}, {"down", kPacked}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr Attribute kAttributes[] = {{"epsilon", AttributeType::kFloat}};

  explicit GatedMlp(const Attributes& attributes)
      : session_(attributes.session()), epsilon_(attributes.magnitude("epsilon")) {}

  void compute(const Call& call) const {
    const PackedWeights gate_up = call.weights(kGateUp, /*gated=*/true);
    const PackedWeights down = call.weights(kDown);
    require_pair("gate_up", gate_up, down);
    require(down.outputs == gate_up.inputs, "gate_up takes ", gate_up.inputs, " channels to ",
            gate_up.outputs, ", but down takes ", down.inputs, " to ", down.outputs);
    const auto x = call.matrix(kX, Call::kAny, gate_up.inputs);
    session_->run(MlpJob{.x = x,
                         .norm = call.norm(kGain, x.columns, epsilon_),
                         .mlp = {{gate_up, nullptr, Activation::kSilu}, {down}},
                         .residual = x,
                         .out = call.output_matrix(0, x.rows, x.columns)},
                  call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
  float epsilon_;
};

}  // namespace amx
