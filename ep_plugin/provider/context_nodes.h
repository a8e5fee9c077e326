// EPContext nodes, which stand for packed GEMMs in a saved model, and the file that they name.
#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include "ops/ort.h"
#include "provider/options.h"
#include "provider/packed_gemm.h"

namespace amx {

// ONNX Runtime itself refuses another provider's, unless that provider is there to take it.
bool is_our_context(Ort::ConstNode node);

// Writes the context, and returns a node to replace each of `fused`. `source` is the path of the
// model that was opened, if it has one.
std::vector<Ort::Node> save_context(const std::vector<PackedGemm>& gemms,
                                    std::span<const OrtNode* const> fused,
                                    const ContextOptions& options,
                                    const std::filesystem::path& source);

// Maps each file once, however many nodes name it.
class ContextLoader {
 public:
  // `model` is empty if the model came as bytes, and the session names no path for it.
  explicit ContextLoader(std::filesystem::path model) : model_(std::move(model)) {}

  PackedGemm load(Ort::ConstNode node);

 private:
  SharedBytes open(const std::filesystem::path& name);

  std::filesystem::path model_;
  std::map<std::filesystem::path, SharedBytes> files_;
};

}  // namespace amx
