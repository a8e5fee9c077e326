// A standard MatMul or Gemm with constant weights, and what follows it that one kernel can do.
#pragma once

#include <string>
#include <vector>

#include "provider/activation.h"
#include "provider/graph.h"

namespace amx {

struct ProductWeights {
  Constant matrix;
  bool outputs_first = false;  // as PyTorch stores them; MatMul has the inputs first
  float scale = 1;

  size_t outputs() const { return matrix.shape[outputs_first ? 0 : 1]; }
  size_t inputs() const { return matrix.shape[outputs_first ? 1 : 0]; }
};

struct Product {
  std::vector<Ort::ConstNode> nodes;  // in order
  ProductWeights weights;
  std::vector<float> bias;  // [outputs], or empty
  ActivationMatch activation;

  Ort::ConstValueInfo result() const { return nodes.back().GetOutputs()[0]; }
};

bool is_product(Ort::ConstNode node);

// Throws std::invalid_argument, with the reason, if the node is better left to the CPU provider.
Product match_product(Ort::ConstNode node);

std::string describe(const Product& product);

}  // namespace amx
