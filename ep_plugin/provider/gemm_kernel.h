// Runs a claimed group of nodes. It holds all its constants, so the graph lets the originals go.
#pragma once

#include <vector>

#include "ops/session_state.h"
#include "provider/packed_gemm.h"

namespace amx {

class GemmKernel : public OrtNodeComputeInfo {
 public:
  // `fused` is the node that ONNX Runtime has put in the group's place.
  GemmKernel(PackedGemm gemm, Ort::ConstNode fused, const SessionState& session);

 private:
  using Shape = std::vector<int64_t>;

  void compute(OrtKernelContext* context) const;
  void run_linear(Matrix<const float> x, const Shape& shape, Ort::KernelContext call) const;
  void run_qkv(Matrix<const float> x, Shape shape, Ort::KernelContext call) const;
  float* output(size_t index, const Shape& shape, Ort::KernelContext call) const;
  const float* bias() const { return gemm_.bias.empty() ? nullptr : gemm_.bias.data(); }

  const SessionState& session_;
  PackedGemm gemm_;
  PackedWeights weights_;
  // Where the GEMM's inputs and outputs are among those of the fused node.
  std::vector<size_t> inputs_;
  std::vector<size_t> outputs_;
};

}  // namespace amx
