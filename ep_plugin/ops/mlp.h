#pragma once

#include "ops/operator.h"

namespace amx {

inline void require_pair(const char* name, const PackedWeights& up, const PackedWeights& down) {
  require(down.inputs == up.outputs, name, " takes ", up.inputs, " channels to ", up.outputs,
          ", but down takes ", down.inputs, " to ", down.outputs);
  require(down.format == up.format, name, " and down are packed in different formats");
}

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
      : machine_(attributes.machine()),
        activation_(attributes.activation()),
        epsilon_(attributes.epsilon()) {}

  void compute(const Call& call) const {
    const PackedWeights up(std::as_bytes(call.vector<uint8_t>(kUp)));
    const PackedWeights down = call.weights(kDown);
    require_pair("up", up, down);
    const auto x = call.matrix(kX, Call::kAny, up.inputs);
    machine_->run(MlpJob{.x = x,
                         .norm = call.norm(kGain, x.columns, epsilon_),
                         .up = up,
                         .up_bias = call.vector(kUpBias, (up.gated ? 2 : 1) * up.outputs).data(),
                         .activation = activation_,
                         .down = down,
                         .down_bias = call.vector(kDownBias, down.outputs).data(),
                         .residual = call.matrix(kResidual, x.rows, down.outputs),
                         .out = call.output_matrix(0, x.rows, down.outputs)},
                  call.context());
  }

 private:
  std::shared_ptr<const Machine> machine_;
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
      : machine_(attributes.machine()), epsilon_(attributes.magnitude("epsilon")) {}

  void compute(const Call& call) const {
    const PackedWeights gate_up = call.weights(kGateUp, /*gated=*/true);
    const PackedWeights down = call.weights(kDown);
    require_pair("gate_up", gate_up, down);
    require(down.outputs == gate_up.inputs, "gate_up takes ", gate_up.inputs, " channels to ",
            gate_up.outputs, ", but down takes ", down.inputs, " to ", down.outputs);
    const auto x = call.matrix(kX, Call::kAny, gate_up.inputs);
    machine_->run(MlpJob{.x = x,
                         .norm = call.norm(kGain, x.columns, epsilon_),
                         .up = gate_up,
                         .activation = Activation::kSilu,
                         .down = down,
                         .residual = x,
                         .out = call.output_matrix(0, x.rows, x.columns)},
                  call.context());
  }

 private:
  std::shared_ptr<const Machine> machine_;
  float epsilon_;
};

}  // namespace amx
