// Packing: balance the input channels, scale each row, and lay the result out in tiles.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/common/rotation.h"
#include "kernels/error.h"
#include "kernels/packed_weights.h"

namespace amx {
namespace {

// Scales stay this far inside fp32's range, so that their products do too.
constexpr int kMaxScaleExponent = 40;

double sum_of_squares(std::span<const float> values) {
  double sums[4] = {};  // Four chains, since one would wait on its own latency.
  for (size_t k = 0; k < values.size(); ++k) sums[k % 4] += double{values[k]} * values[k];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

float largest_magnitude(std::span<const float> values) {
  uint32_t bits = 0;  // Magnitudes order as their bits do, and integers vectorise.
  for (const float value : values) bits = std::max(bits, std::bit_cast<uint32_t>(std::abs(value)));
  return std::bit_cast<float>(bits);
}

float power_of_two(double exponent) {
  return std::ldexp(1.0F, static_cast<int>(std::clamp<double>(exponent, -126, 127)));
}

std::vector<float> reciprocals(std::span<const float> scales) {
  std::vector<float> result(scales.size());
  std::ranges::transform(scales, result.begin(), [](float s) { return s == 0 ? 0 : 1 / s; });
  return result;
}

// Integer products suffer when a huge activation meets a tiny weight column, since the activation
// sets its row's scale. Moving each column's norm over to the activations cures that with no data.
// The scales are powers of two, so bf16 weights stay exact; a column of zeros gets zero.
std::vector<float> balance_inputs(Matrix<const float> weights) {
  std::vector<float> scales(weights.columns, 1);
  std::vector<float> row(weights.columns);
  for (int round = 0; round < 2; ++round) {
    const std::vector<float> inverse = reciprocals(scales);
    std::vector<double> energy(weights.columns);
    for (size_t n = 0; n < weights.rows; ++n) {
      for (size_t k = 0; k < row.size(); ++k) row[k] = weights[n][k] * inverse[k];
      const double row_energy = sum_of_squares(row);
      require(std::isfinite(row_energy), "row ", n, " of the weights is not finite");
      const double share = row_energy > 0 ? 1 / row_energy : 0;
      for (size_t k = 0; k < row.size(); ++k) energy[k] += share * row[k] * row[k];
    }
    const double mean = static_cast<double>(weights.rows) / static_cast<double>(weights.columns);
    for (size_t k = 0; k < scales.size(); ++k) {
      const double exponent = std::round(std::log2(scales[k] * std::sqrt(energy[k] / mean)));
      scales[k] =
          energy[k] == 0
              ? 0
              : power_of_two(std::clamp<double>(exponent, -kMaxScaleExponent, kMaxScaleExponent));
    }
  }
  return scales;
}

uint16_t round_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Each of these fills `stored` and returns the row's scale.

// The power of two that makes rounding to int16 safe and as fine as it can be.
float encode_row(std::span<float> row, std::span<uint16_t> stored) {
  constexpr double kRoundingSlack = 1 + 1.0 / 256;
  const double excess = std::max<double>(std::sqrt(sum_of_squares(row)) / kWeightNormLimit,
                                         largest_magnitude(row) / kInt16Limit);
  const float scale = power_of_two(std::ceil(std::log2(excess * kRoundingSlack)));
  const float inverse = 1 / scale;
  std::ranges::transform(row, stored.begin(), [=](float w) { return round_to_bf16(w * inverse); });
  return scale;
}

float encode_row(std::span<float> row, std::span<int8_t> stored) {
  portable::rotate(row.data(), row.size());
  const float scale = std::max(largest_magnitude(row) / kInt8Limit, power_of_two(-126));
  std::ranges::transform(row, stored.begin(),
                         [=](float w) { return static_cast<int8_t>(std::lrint(w / scale)); });
  return scale;
}

size_t column_of(size_t row, const WeightShape& shape) {
  if (!shape.gated) return row;
  const size_t output = row % shape.outputs;
  const size_t half = row / shape.outputs;
  return output / kTileColumns * kPanelColumns + half * kTileColumns + output % kTileColumns;
}

void place_column(std::span<const std::byte> stored, size_t column, const WeightShape& shape,
                  std::byte* tiles) {
  std::byte* top = tiles + column / kPanelColumns * shape.steps() * kStepBytes +
                   offset_in_step(column % kPanelColumns);
  for (size_t word = 0; word < stored.size() / 4; ++word) {
    std::memcpy(top + word / kTileRows * kStepBytes + word % kTileRows * kTileRowBytes,
                &stored[4 * word], 4);
  }
}

template <class Stored>
void pack_rows(Matrix<const float> weights, const WeightShape& shape, std::byte* packed) {
  const WeightLayout layout(shape);
  const std::vector<float> input_scales = balance_inputs(weights);
  std::memcpy(packed + layout.input_scales, input_scales.data(), shape.inputs * sizeof(float));

  const std::vector<float> inverse = reciprocals(input_scales);
  std::vector<float> row(shape.depth());
  std::vector<Stored> stored(shape.depth());
  for (size_t n = 0; n < weights.rows; ++n) {
    std::ranges::fill(row, 0.0F);
    for (size_t k = 0; k < shape.inputs; ++k) row[k] = weights[n][k] * inverse[k];
    const float scale = encode_row(row, stored);
    const size_t column = column_of(n, shape);
    std::memcpy(packed + layout.column_scales + column * sizeof scale, &scale, sizeof scale);
    place_column(std::as_bytes(std::span(stored)), column, shape, packed + layout.tiles);
  }
}

}  // namespace

void pack_weights(Matrix<const float> weights, const WeightShape& shape,
                  std::span<std::byte> packed) {
  const WeightHeader header{.format = static_cast<uint32_t>(shape.format),
                            .gated = shape.gated,
                            .outputs = static_cast<uint32_t>(shape.outputs),
                            .inputs = static_cast<uint32_t>(shape.inputs)};
  std::ranges::fill(packed, std::byte{0});
  std::memcpy(packed.data(), &header, sizeof header);
  if (shape.format == WeightFormat::kBf16) {
    pack_rows<uint16_t>(weights, shape, packed.data());
  } else {
    pack_rows<int8_t>(weights, shape, packed.data());
  }
}

}  // namespace amx
