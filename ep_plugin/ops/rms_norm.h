#pragma once

#include "ops/operator.h"

namespace amx {

class RmsNorm {
 public:
  static constexpr const char* kName = "RmsNorm";
  enum Input : uint8_t { kX, kGain };
  static constexpr Port kInputs[] = {{"x"}, {"gain"}};
  static constexpr Port kOutputs[] = {{"y"}};

  explicit RmsNorm(const Attributes& attributes)
      : machine_(attributes.machine()), epsilon_(attributes.magnitude("epsilon")) {}

  void compute(const Call& call) const {
    const auto x = call.matrix(kX);
    machine_.run(RmsNormJob{.x = x,
                            .norm = {call.vector(kGain, x.columns).data(), epsilon_},
                            .out = call.output_matrix(0, x.rows, x.columns)},
                 call.context());
  }

 private:
  Machine machine_;
  float epsilon_;
};

}  // namespace amx
