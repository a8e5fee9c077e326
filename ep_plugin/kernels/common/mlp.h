// Norm, up (and gate) with the activation, down, and the residual.
#pragma once

#include "kernels/common/linear.h"

namespace amx::AMX_BACKEND {

// Turns the first GEMM's sums into the hidden channels that the second one reads. In bf16 tiles
// they go straight into its operand. Other encodings scale whole rows, so those wait in `buffer`.
class HiddenEpilogue final : public EpilogueOf<HiddenEpilogue> {
 public:
  HiddenEpilogue(const LinearSpec& up, const Operand& hidden, Matrix<float> buffer)
      : up_(up), hidden_(hidden), buffer_(buffer) {}

  // The columns that make one step of the operand.
  size_t unit() const {
    return (up_.weights.gated && buffer_.data == nullptr ? 2 : 1) * kPanelColumns;
  }

  template <class Sum>
  void finish_block(const Sums<Sum>& sums, Overlap<Sum>& overlap) const {
    if constexpr (std::is_same_v<Sum, float>) {
      if (buffer_.data == nullptr) return choose_function<true>(sums, overlap);
    }
    choose_function<false>(sums, overlap);
  }

 private:
  Range channels_of(Range columns) const {
    if (up_.weights.gated) columns = {columns.begin / 2, columns.end / 2};
    return {columns.begin, std::min(columns.end, up_.weights.outputs)};
  }

  template <bool kToTiles, class Sum>
  void choose_function(const Sums<Sum>& sums, Overlap<Sum>& overlap) const {
    function_.apply<kToTiles>([&](const auto& activate) {
      up_.weights.gated ? finish_with<kToTiles, true>(sums, overlap, activate)
                        : finish_with<kToTiles, false>(sums, overlap, activate);
    });
  }

  template <bool kToTiles, bool kGated, class Sum>
  void finish_with(const Sums<Sum>& sums, Overlap<Sum>& overlap, const auto& activate) const {
    const Range channels = channels_of(sums.columns);
    const size_t ahead = channels.begin + sums.columns_ahead / (kGated ? 2 : 1);
    const float* bias = up_.bias != nullptr ? up_.bias + channels.begin : nullptr;
    const size_t to_second_bias = up_.weights.outputs;
    const auto channel = [&](size_t row, auto at) {
      const auto biased = [&, results = sums[row]](size_t column, size_t to_bias) {
        return bias != nullptr ? results.plus(column, at.load(bias + to_bias)) : results[column];
      };
      if constexpr (!kGated) return activate(biased(at.index, 0));
      const size_t gate = at.index + round_down(at.index, kTileColumns);
      return activate(biased(gate, 0)) * biased(gate + kTileColumns, to_second_bias);
    };

    if constexpr (kToTiles) {
      const float* input_scales = hidden_.weights().input_scales + channels.begin;
      std::byte* to = hidden_.tile_row(sums.rows.begin, channels.begin);
      const std::byte* later = hidden_.tile_row(sums.rows.begin + sums.rows_ahead, ahead);
      const auto finish = [&](auto size) {
        for (size_t row = sums.rows.begin; row < sums.rows.end;
             ++row, to += kTileRowBytes, later += kTileRowBytes) {
          prefetch_to_write(later);
          store_tile_rows(
              size, [&](auto at) { return channel(row, at) * at.load(input_scales); }, to);
          overlap.advance(kGated ? 2 * size : size);
        }
      };
      with_usual<kPanelColumns>(channels.size(), finish);
    } else {
      const Matrix<float> buffer = buffer_;  // A copy, which no store of a result can alias.
      for (size_t row = sums.rows.begin; row < sums.rows.end; ++row) {
        const float* later = buffer[row + sums.rows_ahead] + ahead;
        float* out = buffer[row] + channels.begin;
        for_each_slot(channels.size(), [&](auto at) {
          prefetch_to_write(later + at.index);
          at.store(channel(row, at), out);
        });
        overlap.advance(sums.columns.size());
      }
    }
  }

  const LinearSpec& up_;
  ActivationFunction function_{up_.activation};
  const Operand& hidden_;
  Matrix<float> buffer_;
};

inline void mlp(const Input& input, const MlpSpec& mlp, const Output& output,
                const Kernels& kernels) {
  for_each_slab(input.x.count, [&](Range slab) {
    Scratch scratch;
    const Operand hidden = kernels.operand(scratch, slab.size(), mlp.down.weights);
    {
      Scratch until_down;
      const Operand x = kernels.operand(until_down, slab.size(), mlp.up.weights);
      Matrix<float> buffer;
      if (!hidden.is_bf16_tiles())
        buffer = take_matrix(until_down, slab.size(), mlp.up.weights.outputs);
      const HiddenEpilogue epilogue(mlp.up, hidden, buffer);
      x.fill(input.part(slab), kernels);
      x.multiply({0, mlp.up.weights.columns()}, epilogue.unit(), kernels, epilogue);
      if (!hidden.is_bf16_tiles()) hidden.fill({{buffer}}, kernels);
    }
    project(hidden, mlp.down, output.part(slab), kernels);
  });
}

}  // namespace amx::AMX_BACKEND
