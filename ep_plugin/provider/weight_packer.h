// Packs a graph's fp32 weights, each matrix once however many products share it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/packed_weights.h"
#include "provider/product.h"

namespace amx {

class WeightPacker {
 public:
  explicit WeightPacker(const std::filesystem::path& model) : folder_(model.parent_path()) {}

  // Throws std::invalid_argument if a weight is not finite.
  std::shared_ptr<const PackedWeights> pack(const ProductWeights& weights);

 private:
  Matrix<const float> load(const ProductWeights& weights);

  std::filesystem::path folder_;
  std::vector<float> loaded_;
  std::map<std::tuple<std::string, bool, float>, std::shared_ptr<const PackedWeights>> packed_;
};

}  // namespace amx
