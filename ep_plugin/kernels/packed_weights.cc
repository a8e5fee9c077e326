#include "kernels/packed_weights.h"

#include <algorithm>
#include <cstring>

#include "kernels/error.h"

namespace amx {
namespace {

// In the order of the enumeration.
constexpr std::string_view kFormatNames[] = {"bf16", "int8", "int4"};

WeightShape read_shape(std::span<const std::byte> bytes) {
  WeightHeader header;
  require(bytes.size() >= sizeof header, "packed weights are cut short: ", bytes.size(), " bytes");
  std::memcpy(&header, bytes.data(), sizeof header);
  require(header.magic == WeightHeader::kMagic, "the weights are not packed, or are damaged");
  require(header.version <= WeightHeader::kVersion, "packed weights have format version ",
          header.version, ", and this library reads up to ", WeightHeader::kVersion,
          ": upgrade onnxruntime-ep-amx");
  const auto format = static_cast<WeightFormat>(header.format);
  require(header.format < std::size(kFormatNames) && header.version > 0 && header.gated <= 1,
          "packed weights have a damaged header");
  return {header.outputs, header.inputs, format, header.gated != 0};
}

}  // namespace

WeightFormat parse_weight_format(std::string_view name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  require(found != std::end(kFormatNames), "weights must be bf16, int8 or int4, not '", name, "'");
  return static_cast<WeightFormat>(found - kFormatNames);
}

std::string_view name_of(WeightFormat format) { return kFormatNames[static_cast<size_t>(format)]; }

WeightLayout::WeightLayout(const WeightShape& shape)
    : column_scales(sizeof(WeightHeader)),
      input_scales(column_scales + shape.columns() * sizeof(float)),
      tiles(input_scales + shape.depth() * sizeof(float)),
      size(tiles + shape.panels() * shape.steps() * shape.step_bytes()) {
  require(shape.outputs >= 1 && shape.outputs <= kMaxOutputs && shape.inputs >= 1 &&
              shape.inputs <= kMaxInputs,
          "weights have ", shape.outputs, " outputs and ", shape.inputs,
          " inputs; the limits are 1 to ", kMaxOutputs, " and 1 to ", kMaxInputs);
}

PackedWeights::PackedWeights(std::span<const std::byte> bytes) : WeightShape(read_shape(bytes)) {
  const WeightLayout layout(*this);
  require(bytes.size() == layout.size, "packed weights of ", outputs, " outputs and ", inputs,
          " inputs take ", layout.size, " bytes, but there are ", bytes.size());
  require(reinterpret_cast<uintptr_t>(bytes.data()) % alignof(float) == 0,
          "packed weights must start at a multiple of 4 bytes");
  column_scales = reinterpret_cast<const float*>(bytes.data() + layout.column_scales);
  input_scales = reinterpret_cast<const float*>(bytes.data() + layout.input_scales);
  tiles = bytes.data() + layout.tiles;
}

}  // namespace amx
