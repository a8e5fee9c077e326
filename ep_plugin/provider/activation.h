// Recognises an activation by what it computes, since every exporter spells GELU its own way.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/backend.h"
#include "ops/ort.h"

namespace amx {

struct ActivationMatch {
  Activation activation = Activation::kNone;
  std::string_view name;
  std::vector<Ort::ConstNode> nodes;  // The last gives the result.
};

// The activation that `x` goes through, if nothing else reads `x` or a value along the way.
ActivationMatch match_activation(Ort::ConstValueInfo x);

// The activation of a node that adds a bias first, as ONNX Runtime's optimizer leaves them.
ActivationMatch match_biased_activation(Ort::ConstNode node);

}  // namespace amx
