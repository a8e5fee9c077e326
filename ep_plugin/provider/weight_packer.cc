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

struct alignas(kCacheLine) Line {
  std::byte bytes[kCacheLine];
};

struct OwnedWeights {
  explicit OwnedWeights(Matrix<const float> weights) : view(fill(weights)) {}

  std::span<const std::byte> fill(Matrix<const float> weights) {
    const WeightShape shape{.outputs = weights.rows, .inputs = weights.columns};
    const size_t size = WeightLayout(shape).size;
    memory.resize(ceil_div(size, kCacheLine));
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(memory)).first(size);
    pack_weights(weights, shape, bytes);
    return bytes;
  }

  std::vector<Line> memory;
  PackedWeights view;
};

}  // namespace

std::shared_ptr<const PackedWeights> WeightPacker::pack(const ProductWeights& weights) {
  // Before the look-up, as a NaN would equal any key.
  require(std::isfinite(weights.scale), "its weights are not all finite");
  auto& packed = packed_[{weights.matrix.value.GetName(), weights.outputs_first, weights.scale}];
  if (!packed) {
    const auto owned = std::make_shared<const OwnedWeights>(load(weights));
    packed = {owned, &owned->view};
  }
  return packed;
}

// As [outputs, inputs], with the scale applied.
Matrix<const float> WeightPacker::load(const ProductWeights& weights) {
  constexpr size_t kBand = kCacheLine / sizeof(float);  // A transposed band fills whole lines.
  const size_t stride = spread_stride<float>(weights.inputs());
  loaded_.resize(std::max(loaded_.size(), weights.outputs() * stride));
  const size_t rows = weights.matrix.shape[0];
  const size_t columns = weights.matrix.shape[1];
  const size_t row_step = weights.outputs_first ? stride : 1;
  const size_t column_step = weights.outputs_first ? 1 : stride;

  Reader reader(weights.matrix, folder_);
  bool finite = true;
  for (size_t first = 0; first < rows; first += kBand) {
    const size_t count = std::min(kBand, rows - first);
    const float* band = reader.next(count * columns);
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = 0; row < count; ++row) {
        const float weight = weights.scale * band[row * columns + column];
        finite &= std::isfinite(weight);
        loaded_[(first + row) * row_step + column * column_step] = weight;
      }
    }
  }
  require(finite, "its weights are not all finite");
  return {loaded_.data(), weights.outputs(), weights.inputs(), stride};
}

}  // namespace amx
