#include "provider/product_kernel.h"

#include <utility>

namespace amx {

ProductKernel::ProductKernel(const Product& product, WeightPacker& packer, const Machine& machine)
    : OrtNodeComputeInfo{},
      machine_(machine),
      name_(describe(product.nodes.front())),
      weights_(packer.pack(product.weights)),
      bias_(product.bias),
      activation_(product.activation.activation) {
  ort_version_supported = ORT_API_VERSION;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* info, void*, OrtKernelContext* context) {
    const auto* self = static_cast<const ProductKernel*>(info);
    return guarded(self->name_, [&] { self->compute(context); });
  };
}

void ProductKernel::compute(OrtKernelContext* context) const {
  const Ort::KernelContext call(context);
  const Ort::ConstValue x = call.GetInput(0);
  const auto info = x.GetTensorTypeAndShapeInfo();
  const size_t inputs = weights_->inputs;
  const size_t outputs = weights_->outputs;
  std::vector<int64_t> shape = info.GetShape();
  require(!shape.empty() && std::cmp_equal(shape.back(), inputs),
          "the last dimension of its input must be ", inputs);
  shape.back() = static_cast<int64_t>(outputs);
  const size_t rows = info.GetElementCount() / inputs;
  auto* out = call.GetOutput(0, shape).GetTensorMutableData<float>();
  machine_.run(LinearJob{.x = {x.GetTensorData<float>(), rows, inputs},
                         .weights = *weights_,
                         .bias = bias_.empty() ? nullptr : bias_.data(),
                         .activation = activation_,
                         .out = {out, rows, outputs}},
               context);
}

}  // namespace amx
