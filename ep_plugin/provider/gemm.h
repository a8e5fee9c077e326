// A standard MatMul or Gemm with constant weights, and what one kernel can do along with it.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "provider/activation.h"
#include "provider/graph.h"

namespace amx {

struct GemmWeights {
  Constant matrix;
  bool outputs_first = false;  // as PyTorch stores them; MatMul has the inputs first
  float scale = 1;

  size_t outputs() const { return matrix.shape[outputs_first ? 0 : 1]; }
  size_t inputs() const { return matrix.shape[outputs_first ? 1 : 0]; }
};

struct GemmMatch {
  std::vector<Ort::ConstNode> nodes;  // in order
  GemmWeights weights;
  std::vector<float> bias;  // [outputs], or empty
  ActivationMatch activation;
  Ort::ConstValueInfo residual{nullptr};

  Ort::ConstValueInfo x() const { return nodes.front().GetInputs()[0]; }
  Ort::ConstValueInfo result() const { return nodes.back().GetOutputs()[0]; }
};

// What becomes one kernel: one GEMM, or those of Q, K and V.
using GemmGroup = std::vector<GemmMatch>;

bool is_gemm(Ort::ConstNode node);

// The group of `node`, without the nodes whose ids are in `decided`. Throws std::invalid_argument,
// with the reason, if the node is better left to the CPU provider.
GemmGroup match_group(Ort::ConstNode node, const std::set<size_t>& decided);

std::string describe(const GemmMatch& gemm);

}  // namespace amx
