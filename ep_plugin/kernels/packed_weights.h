// The stored form of a weight matrix, which every back end reads. docs/operators.md has the layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/matrix.h"

namespace amx {

inline constexpr size_t kTileRowBytes = 64;
inline constexpr size_t kTileRows = 16;
inline constexpr size_t kTileBytes = kTileRows * kTileRowBytes;
inline constexpr size_t kTileColumns = 16;

// A panel is 32 outputs over all inputs. It is a run of steps, each two tiles side by side.
inline constexpr size_t kPanelColumns = 2 * kTileColumns;
inline constexpr size_t kStepBytes = 2 * kTileBytes;

// A tile row holds one 32-bit word of consecutive inputs for each of its columns.
constexpr size_t offset_in_step(size_t column) {
  return column / kTileColumns * kTileBytes + column % kTileColumns * sizeof(uint32_t);
}

// Of a column's bytes in a step.
constexpr size_t offset_of_byte(size_t column, size_t byte) {
  return offset_in_step(column) + byte / 4 * kTileRowBytes + byte % 4;
}

// In int4, each 32 inputs of a column are a group. Its byte maps their codes to int8 weights.
struct Int4Group {
  static constexpr int kShiftUnit = 4;

  int scale = 0;  // Each is 0 to 15.
  int shift = 0;

  static constexpr Int4Group of(std::byte byte) {
    return {std::to_integer<int>(byte) & 0x0f, std::to_integer<int>(byte) >> 4};
  }
  constexpr std::byte byte() const { return static_cast<std::byte>(shift << 4 | scale); }
  constexpr int weight(int code) const { return (code - 8) * scale + (shift - 7) * kShiftUnit; }
};

inline constexpr size_t kInt4GroupInputs = 32;
inline constexpr size_t kInt4GroupWords = kInt4GroupInputs / 4;

// An int4 step is one tile row of groups, and then one tile of codes: those of the first tile's
// columns in the low nibbles, and those of the second's in the high ones.
inline constexpr size_t kInt4StepBytes = kTileRowBytes + kTileBytes;

constexpr size_t offset_of_int4_group(size_t column, size_t input) {
  return offset_in_step(column % kTileColumns) + input / kInt4GroupInputs * 2 +
         column / kTileColumns;
}

constexpr size_t offset_of_int4_code(size_t column, size_t input) {
  return kTileRowBytes + offset_of_byte(column % kTileColumns, input);
}

// Rounding adds at most sqrt(inputs) / 2 = 128 to a row's norm, and 32,728 x 65,128 < 2^31. So by
// Cauchy-Schwarz no int32 sum of int16 products overflows, whatever the input.
inline constexpr size_t kMaxInputs = 65536;
inline constexpr float kWeightNormLimit = 32600;
inline constexpr float kActivationNormLimit = 65000;
// Half of int16's range, so that a kernel may add two operands before it multiplies.
inline constexpr float kInt16Limit = 16383;
inline constexpr float kInt8Limit = 127;

inline constexpr size_t kMaxOutputs = size_t{1} << 24;

enum class WeightFormat : uint8_t { kBf16, kInt8, kInt4 };

WeightFormat parse_weight_format(std::string_view name);
std::string_view name_of(WeightFormat format);

struct WeightShape {
  size_t outputs = 0;
  size_t inputs = 0;
  WeightFormat format = WeightFormat::kBf16;
  // Each output has two columns: a panel holds 16 of gate, then the same 16 of up.
  bool gated = false;

  size_t panels() const { return ceil_div(outputs, gated ? kTileColumns : kPanelColumns); }
  size_t columns() const { return panels() * kPanelColumns; }
  size_t step_inputs() const { return format == WeightFormat::kBf16 ? 32 : 64; }
  size_t steps() const { return ceil_div(inputs, step_inputs()); }
  size_t depth() const { return steps() * step_inputs(); }
  size_t step_bytes() const { return format == WeightFormat::kInt4 ? kInt4StepBytes : kStepBytes; }
  bool is_rotated() const { return format != WeightFormat::kBf16; }

  // If gated, the rows are those of gate and then those of up.
  size_t column_of(size_t row) const {
    if (!gated) return row;
    const size_t output = row % outputs;
    return output / kTileColumns * kPanelColumns + row / outputs * kTileColumns +
           output % kTileColumns;
  }
};

struct WeightHeader {
  static constexpr uint32_t kMagic = 0x57584d41;  // "AMXW"
  static constexpr uint32_t kVersion = 2;         // 1 is the same without int4.

  uint32_t magic = kMagic;
  uint32_t version = kVersion;
  uint32_t format = 0;
  uint32_t gated = 0;
  uint32_t outputs = 0;
  uint32_t inputs = 0;
  uint32_t reserved[10] = {};
};
static_assert(sizeof(WeightHeader) == kCacheLine);

// Where the parts lie, in bytes. Throws if the shape is empty or too large.
struct WeightLayout {
  explicit WeightLayout(const WeightShape& shape);

  size_t column_scales;
  size_t input_scales;
  size_t tiles;
  size_t size;
};

// A checked view. weight[n][k] = column_scales[n] * stored[n][k] * input_scales[k], where integer
// weights have a rotation (rotation.h) between the last two.
struct PackedWeights : WeightShape {
  // Throws, naming the cause, unless `bytes` are whole packed weights of a known version.
  explicit PackedWeights(std::span<const std::byte> bytes);

  const std::byte* step(size_t panel, size_t index) const {
    return tiles + (panel * steps() + index) * step_bytes();
  }

  const float* column_scales;  // [columns()]
  const float* input_scales;   // [depth()]
  const std::byte* tiles;
};

// `weights` is [outputs, inputs]; if gated, the rows of gate and then those of up. `packed` has
// WeightLayout(shape).size bytes. Throws if a weight is not finite.
void pack_weights(Matrix<const float> weights, const WeightShape& shape,
                  std::span<std::byte> packed);

// Writes the `inputs` weights of one output, which must exist, as the packed matrix holds them.
void unpack_row(const PackedWeights& weights, size_t output, float* row);

}  // namespace amx
