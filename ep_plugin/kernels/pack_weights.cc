// Packing: balance the input channels, scale each row, and lay the result out in tiles.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/common/rotation.h"
#include "kernels/error.h"
#include "kernels/int4_rounding.h"
#include "kernels/pack_codes.h"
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

// Each row has the same say in the balance, unless it is much smaller than most. Weight decay
// leaves such rows as noise, which knows nothing of the activations and would drown a tiny column.
double least_live_energy(std::vector<double> row_energies) {
  const auto high = row_energies.begin() + std::ssize(row_energies) * 3 / 4;
  std::ranges::nth_element(row_energies, high);
  return *high / 64;
}

// Integer GEMMs suffer when a huge activation meets a tiny weight column, since the activation
// sets its row's scale. Moving each column's norm over to the activations cures that with no data.
// The scales are powers of two, so bf16 weights stay exact, except in int4, whose error the finer
// balance lowers. A column of zeros gets zero.
std::vector<float> balance_inputs(Matrix<const float> weights, WeightFormat format) {
  std::vector<float> scales(weights.columns, 1);
  std::vector<float> row(weights.columns);
  for (int round = 0; round < 2; ++round) {
    const std::vector<float> inverse = reciprocals(scales);
    const auto read = [&](size_t n) {
      for (size_t k = 0; k < row.size(); ++k) row[k] = weights[n][k] * inverse[k];
    };
    std::vector<double> row_energies(weights.rows);
    for (size_t n = 0; n < weights.rows; ++n) {
      read(n);
      row_energies[n] = sum_of_squares(row);
      require(std::isfinite(row_energies[n]), "row ", n, " of the weights is not finite");
    }
    const double least = least_live_energy(row_energies);
    std::vector<double> energy(weights.columns);
    for (size_t n = 0; n < weights.rows; ++n) {
      if (row_energies[n] == 0) continue;
      read(n);
      const double share = 1 / std::max(row_energies[n], least);
      for (size_t k = 0; k < row.size(); ++k) energy[k] += share * row[k] * row[k];
    }
    const double mean =
        std::reduce(energy.begin(), energy.end()) / static_cast<double>(weights.columns);
    for (size_t k = 0; k < scales.size(); ++k) {
      const double exponent = std::clamp<double>(std::log2(scales[k] * std::sqrt(energy[k] / mean)),
                                                 -kMaxScaleExponent, kMaxScaleExponent);
      scales[k] = energy[k] == 0                  ? 0
                  : format == WeightFormat::kInt4 ? static_cast<float>(std::exp2(exponent))
                                                  : power_of_two(std::round(exponent));
    }
  }
  return scales;
}

uint16_t round_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Where one column of weights goes.
struct Column {
  std::byte* panel;
  size_t index;  // within the panel
};

// One class for each format. pack(row, column) stores the row, and returns its scale.

template <class Stored>
class WordPacker {
 public:
  explicit WordPacker(size_t depth) : stored_(depth) {}

 protected:
  void place(std::span<const float> row, Column column, const auto& round) {
    std::ranges::transform(row, stored_.begin(), round);
    const std::span bytes = std::as_bytes(std::span(stored_));
    for (size_t i = 0; i < bytes.size(); i += 4) {
      std::memcpy(column.panel + i / kTileRowBytes * kStepBytes +
                      offset_of_byte(column.index, i % kTileRowBytes),
                  &bytes[i], 4);
    }
  }

 private:
  std::vector<Stored> stored_;
};

struct Bf16Packer : WordPacker<uint16_t> {
  using WordPacker::WordPacker;

  // The scale is the power of two that makes rounding to int16 safe and as fine as it can be.
  float pack(std::span<const float> row, Column column) {
    constexpr double kRoundingSlack = 1 + 1.0 / 256;
    const double excess = std::max<double>(std::sqrt(sum_of_squares(row)) / kWeightNormLimit,
                                           largest_magnitude(row) / kInt16Limit);
    const float scale = power_of_two(std::ceil(std::log2(excess * kRoundingSlack)));
    const float inverse = 1 / scale;
    place(row, column, [=](float w) { return round_to_bf16(w * inverse); });
    return scale;
  }
};

struct Int8Packer : WordPacker<int8_t> {
  using WordPacker::WordPacker;

  float pack(std::span<const float> row, Column column) {
    const float scale = std::max(largest_magnitude(row) / kInt8Limit, power_of_two(-126));
    place(row, column, [=](float w) { return static_cast<int8_t>(std::lrint(w / scale)); });
    return scale;
  }
};

class Int4Packer {
 public:
  explicit Int4Packer(size_t depth) : codes_(depth), groups_(depth / kInt4GroupInputs) {}

  // The panel starts as zeros, and two columns share each byte of codes.
  float pack(std::span<const float> row, Column column) {
    const float scale = round_to_int4(row, codes_, groups_);
    for (size_t k = 0; k < row.size(); k += 4) {
      std::byte* step = column.panel + k / kTileRowBytes * kInt4StepBytes;
      const size_t input = k % kTileRowBytes;
      step[offset_of_int4_group(column.index, input)] = groups_[k / kInt4GroupInputs].byte();
      std::byte* place = step + offset_of_int4_code(column.index, input);
      uint32_t word = 0;
      uint32_t codes = 0;
      std::memcpy(&word, place, sizeof word);
      std::memcpy(&codes, &codes_[k], sizeof codes);
      word |= column.index < kTileColumns ? codes : codes << 4;
      std::memcpy(place, &word, sizeof word);
    }
    return scale;
  }

 private:
  std::vector<uint8_t> codes_;
  std::vector<Int4Group> groups_;
};

// Each row is to be multiplied by its number in `row_scales`, if there are any.
template <class Packer>
void pack_rows(Matrix<const float> weights, std::span<const float> input_scales,
               std::span<const float> row_scales, const WeightShape& shape,
               std::span<std::byte> bytes) {
  const WeightHeader header{.format = static_cast<uint32_t>(shape.format),
                            .gated = shape.gated,
                            .outputs = static_cast<uint32_t>(shape.outputs),
                            .inputs = static_cast<uint32_t>(shape.inputs)};
  const WeightLayout layout(shape);
  std::byte* packed = bytes.data();
  std::ranges::fill(bytes, std::byte{0});
  std::memcpy(packed, &header, sizeof header);
  std::memcpy(packed + layout.input_scales, input_scales.data(), shape.inputs * sizeof(float));

  const std::vector<float> inverse = reciprocals(input_scales);
  const size_t panel_bytes = shape.steps() * shape.step_bytes();
  std::vector<float> row(shape.depth());
  Packer packer(shape.depth());
  for (size_t n = 0; n < weights.rows; ++n) {
    std::ranges::fill(row, 0.0F);
    for (size_t k = 0; k < shape.inputs; ++k) row[k] = weights[n][k] * inverse[k];
    if (shape.is_rotated()) portable::rotate(row.data(), row.size());
    const size_t column = shape.column_of(n);
    float scale = packer.pack(row, {packed + layout.tiles + column / kPanelColumns * panel_bytes,
                                    column % kPanelColumns});
    if (!row_scales.empty()) scale *= row_scales[n];
    std::memcpy(packed + layout.column_scales + column * sizeof scale, &scale, sizeof scale);
  }
}

}  // namespace

void pack_weights(Matrix<const float> weights, const WeightShape& shape,
                  std::span<std::byte> packed) {
  const std::vector<float> balance = balance_inputs(weights, shape.format);
  switch (shape.format) {
    case WeightFormat::kBf16:
      return pack_rows<Bf16Packer>(weights, balance, {}, shape, packed);
    case WeightFormat::kInt8:
      return pack_rows<Int8Packer>(weights, balance, {}, shape, packed);
    case WeightFormat::kInt4:
      return pack_rows<Int4Packer>(weights, balance, {}, shape, packed);
  }
}

// A balance would halve the codes of large columns, and the int16 kernels would round them. It
// would gain nothing: where an activation is huge, the codes' own rounding is the larger error.
void pack_codes(Matrix<const float> codes, std::span<const float> scales, const WeightShape& shape,
                std::span<std::byte> packed) {
  require(shape.format == WeightFormat::kBf16, "only bf16 holds codes as they are");
  require(scales.size() == codes.rows, "each row of codes needs one scale");
  for (size_t n = 0; n < codes.rows; ++n) {
    require(std::isfinite(largest_magnitude({codes[n], codes.columns}) * scales[n]), "row ", n,
            " of the weights is not finite");
  }
  pack_rows<Bf16Packer>(codes, std::vector<float>(codes.columns, 1), scales, shape, packed);
}

}  // namespace amx
