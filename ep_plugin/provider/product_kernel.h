// Runs a claimed product. It holds all its constants, so the graph lets the originals go.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/machine.h"
#include "provider/product.h"
#include "provider/weight_packer.h"

namespace amx {

class ProductKernel : public OrtNodeComputeInfo {
 public:
  ProductKernel(const Product& product, WeightPacker& packer, const Machine& machine);

 private:
  void compute(OrtKernelContext* context) const;

  const Machine& machine_;
  std::string name_;
  std::shared_ptr<const PackedWeights> weights_;
  std::vector<float> bias_;
  Activation activation_;
};

}  // namespace amx
