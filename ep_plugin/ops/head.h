#pragma once

#include "ops/operator.h"

namespace amx {

class Head {
 public:
  static constexpr const char* kName = "Head";
  enum Input : uint8_t { kX, kWeights, kBias };
  static constexpr Port kInputs[] = {{"x"}, {"weights"}, {"bias", kFloat, kOptional}};
  static constexpr Port kOutputs[] = {{"y"}};

  explicit Head(const Attributes& attributes) : machine_(attributes.machine()) {}

  void compute(const Call& call) const {
    const auto x = call.matrix(kX);
    const auto weights = call.matrix(kWeights, Call::kAny, x.columns);
    machine_.run(HeadJob{.x = x,
                         .weights = weights,
                         .bias = call.vector(kBias, weights.rows).data(),
                         .out = call.output_matrix(0, x.rows, weights.rows)},
                 call.context());
  }

 private:
  Machine machine_;
};

}  // namespace amx
