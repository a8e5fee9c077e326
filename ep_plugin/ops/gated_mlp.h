#pragma once

#include "ops/operator.h"

namespace amx {

class GatedMlp {
 public:
  static constexpr const char* kName = "GatedMlp";
  enum Input : uint8_t { kX, kGain, kGateUp, kDown };
  static constexpr Port kInputs[] = {{"x"}, {"gain"}, {"gate_up", kPacked}, {"down", kPacked}};
  static constexpr Port kOutputs[] = {{"y"}};

  explicit GatedMlp(const Attributes& attributes)
      : machine_(attributes.machine()), epsilon_(attributes.magnitude("epsilon")) {}

  void compute(const Call& call) const {
    const PackedWeights gate_up = call.weights(kGateUp, /*gated=*/true);
    const PackedWeights down = call.weights(kDown);
    require(down.inputs == gate_up.outputs && down.outputs == gate_up.inputs, "gate_up takes ",
            gate_up.inputs, " channels to ", gate_up.outputs, ", but down takes ", down.inputs,
            " to ", down.outputs);
    require(down.format == gate_up.format, "gate_up and down are packed in different formats");
    const auto x = call.matrix(kX, Call::kAny, gate_up.inputs);
    machine_.run(GatedMlpJob{.x = x,
                             .norm = {call.vector(kGain, x.columns).data(), epsilon_},
                             .gate_up = gate_up,
                             .down = down,
                             .out = call.output_matrix(0, x.rows, x.columns)},
                 call.context());
  }

 private:
  Machine machine_;
  float epsilon_;
};

}  // namespace amx
