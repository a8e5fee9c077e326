// Packs a graph's fp32 weights, each matrix once however many GEMMs share it.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "provider/gemm.h"
#include "provider/packed_gemm.h"

namespace amx {

class WeightPacker {
 public:
  explicit WeightPacker(const std::filesystem::path& model) : folder_(model.parent_path()) {}

  // Throws std::invalid_argument if a weight is not finite.
  PackedGemm pack(const GemmGroup& group);

 private:
  // For each matrix: its name, whether its outputs come first, and its scale.
  using Key = std::vector<std::tuple<std::string, bool, float>>;

  SharedBytes pack_side_by_side(const GemmGroup& group);
  void load(const GemmWeights& weights, Matrix<float> into) const;

  std::filesystem::path folder_;
  std::vector<float> loaded_;
  std::map<Key, SharedBytes> packed_;
};

}  // namespace amx
