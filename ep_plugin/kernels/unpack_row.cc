// Reads one output's weights back, for a model that looks its embeddings up in its packed head.
#include <bit>
#include <cstring>

#include "kernels/common/rotation.h"
#include "kernels/packed_weights.h"
#include "kernels/scratch.h"

namespace amx {
namespace {

template <class Stored>
Stored read(const std::byte* step, size_t column, size_t input) {
  Stored value;
  std::memcpy(&value, step + offset_of_byte(column, input * sizeof value), sizeof value);
  return value;
}

float stored_weight(WeightFormat format, const std::byte* step, size_t column, size_t input) {
  if (format == WeightFormat::kBf16) {
    return std::bit_cast<float>(uint32_t{read<uint16_t>(step, column, input)} << 16);
  }
  if (format == WeightFormat::kInt8) return read<int8_t>(step, column, input);
  const std::byte codes = step[offset_of_int4_code(column, input)];
  const auto code = std::to_integer<int>(column < kTileColumns ? codes : codes >> 4) & 0x0f;
  return static_cast<int8_t>(Int4Group::of(step[offset_of_int4_group(column, input)]).weight(code));
}

}  // namespace

void unpack_row(const PackedWeights& weights, size_t output, float* row) {
  const size_t column = weights.column_of(output);
  const size_t step_inputs = weights.step_inputs();
  Scratch scratch;
  auto* values = scratch.take<float>(weights.depth());
  for (size_t index = 0; index < weights.steps(); ++index) {
    const std::byte* step = weights.step(column / kPanelColumns, index);
    for (size_t k = 0; k < step_inputs; ++k) {
      values[index * step_inputs + k] =
          stored_weight(weights.format, step, column % kPanelColumns, k);
    }
  }
  if (weights.is_rotated()) portable::rotate_back(values, weights.depth());
  for (size_t k = 0; k < weights.inputs; ++k) {
    row[k] = values[k] * weights.column_scales[column] * weights.input_scales[k];
  }
}

}  // namespace amx
