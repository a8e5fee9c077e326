// One session's provider. It claims our operators, and the standard products that it runs faster.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "ops/machine.h"
#include "provider/product_kernel.h"

namespace amx {

class Provider : public OrtEp {
 public:
  explicit Provider(const Ort::Logger& logger);

 private:
  void claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims);
  bool claim_product(Ort::ConstNode node, WeightPacker& packer, OrtEpGraphSupportInfo* claims);
  OrtNodeComputeInfo* compile(Ort::ConstNode fused);
  void log(OrtLoggingLevel level, const std::string& message) const;

  Ort::Logger logger_;
  Machine machine_;
  std::string handicap_;  // why the graph at hand is left to stock products, if it is
  // Only packing tells whether weights are usable, so kernels are made when they are claimed. Here
  // they wait for `compile`, by the name of their output.
  std::map<std::string, std::unique_ptr<ProductKernel>> claimed_;
};

}  // namespace amx
