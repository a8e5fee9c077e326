#include "provider/gemm_kernel.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "kernels/scratch.h"

namespace amx {
namespace {

// Floats that are worth a task of their own, when they are only copied or added.
constexpr size_t kTaskFloats = 32'768;

std::vector<size_t> find_places(const std::vector<std::string>& names,
                                const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<size_t> places;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(values, name, &Ort::ConstValueInfo::GetName);
    require(found != values.end(), "the graph makes no use of '", name, "'");
    places.push_back(found - values.begin());
  }
  return places;
}

size_t count_rows(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
}

template <class Visit>
void for_each_row(size_t rows, size_t width, Ort::KernelContext call, const Visit& visit) {
  const size_t tasks = std::min(rows, ceil_div(rows * width, kTaskFloats));
  SessionExecutor(call.GetOrtKernelContext()).for_each(tasks, [&](size_t task) {
    const Range share = Range{0, rows}.share(task, tasks);
    for (size_t row = share.begin; row < share.end; ++row) visit(row);
  });
}

// The shape of a sum, for terms of the same rank and width.
std::vector<int64_t> broadcast(std::vector<int64_t> shape, const std::vector<int64_t>& other) {
  require(shape.size() == other.size() && shape.back() == other.back(),
          "its residual must have the rank and the last dimension of its result");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) shape[axis] = other[axis];
    require(other[axis] == shape[axis] || other[axis] == 1,
            "its residual cannot be broadcast to its result, in dimension ", axis);
  }
  return shape;
}

// The row of a term that goes into this row of the sum.
size_t row_of_term(size_t row, const std::vector<int64_t>& sum, const std::vector<int64_t>& term) {
  size_t found = 0;
  size_t stride = 1;
  for (size_t axis = sum.size() - 1; axis-- > 0; row /= sum[axis]) {
    found += row % sum[axis] % term[axis] * stride;
    stride *= term[axis];
  }
  return found;
}

}  // namespace

GemmKernel::GemmKernel(PackedGemm gemm, Ort::ConstNode fused, const SessionState& session)
    : OrtNodeComputeInfo{},
      session_(session),
      gemm_(std::move(gemm)),
      weights_(gemm_.weights.span()),
      inputs_(find_places(gemm_.inputs, fused.GetInputs())),
      outputs_(find_places(gemm_.outputs, fused.GetOutputs())) {
  ort_version_supported = ORT_API_VERSION;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* info, void*, OrtKernelContext* context) {
    const auto* self = static_cast<const GemmKernel*>(info);
    return guarded(self->gemm_.name, [&] { self->compute(context); });
  };
}

void GemmKernel::compute(OrtKernelContext* context) const {
  const Ort::KernelContext call(context);
  const Ort::ConstValue input = call.GetInput(inputs_[0]);
  Shape shape = input.GetTensorTypeAndShapeInfo().GetShape();
  require(!shape.empty() && std::cmp_equal(shape.back(), weights_.inputs),
          "the last dimension of its input must be ", weights_.inputs);
  const Matrix<const float> x{input.GetTensorData<float>(), count_rows(shape), weights_.inputs};
  shape.back() = static_cast<int64_t>(weights_.outputs);
  if (gemm_.kv_width > 0) {
    run_qkv(x, std::move(shape), call);
  } else {
    run_linear(x, shape, call);
  }
}

void GemmKernel::run_linear(Matrix<const float> x, const Shape& shape,
                            Ort::KernelContext call) const {
  const size_t width = weights_.outputs;
  const auto run = [&](const float* residual, float* out) {
    session_.run(LinearJob{.x = x,
                           .linear = {weights_, bias(), gemm_.activation},
                           .residual = {residual, x.rows, width},
                           .out = {out, x.rows, width}},
                 call.GetOrtKernelContext());
  };
  if (inputs_.size() == 1) return run(nullptr, output(0, shape, call));

  const Ort::ConstValue input = call.GetInput(inputs_[1]);
  const auto* residual = input.GetTensorData<float>();
  const Shape residual_shape = input.GetTensorTypeAndShapeInfo().GetShape();
  if (residual_shape == shape) return run(residual, output(0, shape, call));

  // Rare: dimensions that the graph left free have turned out to differ.
  const Shape sum_shape = broadcast(shape, residual_shape);
  float* sum = output(0, sum_shape, call);
  Scratch scratch;
  auto* result = scratch.take<float>(x.rows * width);
  run(nullptr, result);
  for_each_row(count_rows(sum_shape), width, call, [&](size_t row) {
    const float* a = result + row_of_term(row, sum_shape, shape) * width;
    const float* b = residual + row_of_term(row, sum_shape, residual_shape) * width;
    std::transform(a, a + width, b, sum + row * width, std::plus());
  });
}

// The kernel writes K and V side by side, and the graph wants a tensor of each. A slab at a time,
// they are still in the caches when they are copied apart.
void GemmKernel::run_qkv(Matrix<const float> x, Shape shape, Ort::KernelContext call) const {
  const size_t width = gemm_.kv_width;
  const size_t query_width = weights_.outputs - 2 * width;
  shape.back() = static_cast<int64_t>(query_width);
  const Matrix<float> q{output(0, shape, call), x.rows, query_width};
  shape.back() = static_cast<int64_t>(width);
  const Matrix<float> k{output(1, shape, call), x.rows, width};
  const Matrix<float> v{output(2, shape, call), x.rows, width};
  // Nothing is done head by head, so any size serves.
  const Heads heads{query_width / kPanelColumns, width / kPanelColumns, kPanelColumns};

  const size_t slabs = ceil_div(x.rows, kSlabRows);
  for (size_t index = 0; index < slabs; ++index) {
    const Range slab = Range{0, x.rows}.share(index, slabs);
    Scratch scratch;
    const Matrix<float> kv{scratch.take<float>(slab.size() * 2 * width), slab.size(), 2 * width};
    session_.run(QkvJob{.x = {x[slab.begin], slab.size(), x.columns},
                        .norm = {},
                        .qkv = {weights_, bias(), heads},
                        .q = {q[slab.begin], slab.size(), query_width},
                        .kv = kv},
                 call.GetOrtKernelContext());
    for_each_row(kv.rows, kv.columns, call, [&](size_t row) {
      std::copy_n(kv[row], width, k[slab.begin + row]);
      std::copy_n(kv[row] + width, width, v[slab.begin + row]);
    });
  }
}

float* GemmKernel::output(size_t index, const Shape& shape, Ort::KernelContext call) const {
  return call.GetOutput(outputs_[index], shape).GetTensorMutableData<float>();
}

}  // namespace amx
