#include "provider/weight_packer.h"

#include <algorithm>
#include <cmath>
#include <fstream>

namespace amx {
namespace {

// Reads a constant from start to end. External data comes from its file, not through ONNX
// Runtime's mapping, where every page would stay resident until the whole model was packed.
class Reader {
 public:
  Reader(const Constant& constant, const std::filesystem::path& folder) : rest_(constant.data()) {
    Ort::ExternalInitializerInfo external(nullptr);
    Ort::ThrowOnError(constant.value.GetExternalInitializerInfo(external));
    if (external == nullptr) return;
    file_.open(folder / external.GetFilePath(), std::ios::binary);
    file_.seekg(external.GetFileOffset());
  }

  // Valid until the next call.
  const float* next(size_t count) {
    const float* in_memory = rest_.data();
    rest_ = rest_.subspan(count);
    if (!file_.is_open()) return in_memory;
    buffer_.resize(count);
    file_.read(reinterpret_cast<char*>(buffer_.data()), count * sizeof(float));
    require(file_.good(), "its weights cannot be read");
    return buffer_.data();
  }

 private:
  std::span<const float> rest_;
  std::ifstream file_;
  std::vector<float> buffer_;
};

// The biases side by side, with zeros for a GEMM that has none; or nothing if none has one.
std::vector<float> join_biases(const GemmGroup& group) {
  std::vector<float> biases;
  if (std::ranges::all_of(group, [](const GemmMatch& gemm) { return gemm.bias.empty(); }))
    return {};
  for (const GemmMatch& gemm : group) {
    const size_t end = biases.size() + gemm.weights.outputs();
    biases.insert(biases.end(), gemm.bias.begin(), gemm.bias.end());
    biases.resize(end);
  }
  return biases;
}

}  // namespace

PackedGemm WeightPacker::pack(const GemmGroup& group) {
  const GemmMatch& first = group.front();
  PackedGemm packed{.name = describe(first.nodes.front()),
                    .inputs = {first.x().GetName()},
                    .outputs = {},
                    .weights = pack_side_by_side(group),
                    .bias = join_biases(group),
                    .activation = first.activation.activation,
                    .kv_width = group.size() > 1 ? group.back().weights.outputs() : 0};
  if (first.residual != nullptr) packed.inputs.push_back(first.residual.GetName());
  for (const GemmMatch& gemm : group) packed.outputs.push_back(gemm.result().GetName());
  return packed;
}

SharedBytes WeightPacker::pack_side_by_side(const GemmGroup& group) {
  Key key;
  WeightShape shape{.inputs = group.front().weights.inputs()};
  for (const GemmMatch& gemm : group) {
    const GemmWeights& weights = gemm.weights;
    // Before the look-up, as a NaN would equal any key.
    require(std::isfinite(weights.scale), "its weights are not all finite");
    key.emplace_back(weights.matrix.value.GetName(), weights.outputs_first, weights.scale);
    shape.outputs += weights.outputs();
  }
  SharedBytes& packed = packed_[key];
  if (packed.data) return packed;

  const size_t stride = spread_stride<float>(shape.inputs);
  loaded_.resize(std::max(loaded_.size(), shape.outputs * stride));
  const Matrix<float> all{loaded_.data(), shape.outputs, shape.inputs, stride};
  size_t row = 0;
  for (const GemmMatch& gemm : group) {
    load(gemm.weights, {all[row], gemm.weights.outputs(), shape.inputs, stride});
    row += gemm.weights.outputs();
  }
  packed = SharedBytes::make(WeightLayout(shape).size,
                             [&](std::span<std::byte> bytes) { pack_weights(all, shape, bytes); });
  return packed;
}

// As [outputs, inputs], with the scale applied.
void WeightPacker::load(const GemmWeights& weights, Matrix<float> into) const {
  constexpr size_t kBand = kCacheLine / sizeof(float);  // A transposed band fills whole lines.
  const size_t rows = weights.matrix.shape[0];
  const size_t columns = weights.matrix.shape[1];
  const size_t row_step = weights.outputs_first ? into.stride : 1;
  const size_t column_step = weights.outputs_first ? 1 : into.stride;

  Reader reader(weights.matrix, folder_);
  bool finite = true;
  for (size_t first = 0; first < rows; first += kBand) {
    const size_t count = std::min(kBand, rows - first);
    const float* band = reader.next(count * columns);
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = 0; row < count; ++row) {
        const float weight = weights.scale * band[row * columns + column];
        finite &= std::isfinite(weight);
        into.data[(first + row) * row_step + column * column_step] = weight;
      }
    }
  }
  require(finite, "its weights are not all finite");
}

}  // namespace amx
