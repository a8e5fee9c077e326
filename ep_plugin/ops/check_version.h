// ONNX Runtime hides a node's unknown attributes from us, so an old library would run a new graph
// with its old meaning. This node makes it refuse the graph instead.
#pragma once

#include <algorithm>

#include "ops/operator.h"

namespace amx {

// Raise it whenever an operator gains an attribute, or any other new meaning.
inline constexpr size_t kGraphVersion = 5;

class CheckVersion {
 public:
  static constexpr const char* kName = "CheckVersion";
  static constexpr Port kInputs[] = {{"x", kInt64}};
  static constexpr Port kOutputs[] = {{"y", kInt64}};
  static constexpr Attribute kAttributes[] = {{"version", AttributeType::kInt}};

  explicit CheckVersion(const Attributes& attributes) {
    const size_t version = attributes.count("version");
    require(version <= kGraphVersion, "this graph has version ", version,
            ", and this library reads up to ", kGraphVersion, ": upgrade onnxruntime-ep-amx");
  }

  static void compute(const Call& call) {
    const Ort::KernelContext context(call.context());
    const Ort::ConstValue x = context.GetInput(0);
    const auto info = x.GetTensorTypeAndShapeInfo();
    std::copy_n(x.GetTensorData<int64_t>(), info.GetElementCount(),
                context.GetOutput(0, info.GetShape()).GetTensorMutableData<int64_t>());
  }
};

}  // namespace amx
