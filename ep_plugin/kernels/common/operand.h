// The activations of one product, encoded for an engine, in strips of Engine::kRows rows.
#pragma once

#include <cstring>

#include "kernels/backend.h"
#include "kernels/common/encodings.h"
#include "kernels/common/rotation.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

template <class Engine>
class Operand {
 public:
  using Encoding = Engine::Encoding;
  static constexpr size_t kStripStepBytes = Engine::kRows * Encoding::kStepBytes;

  Operand(Scratch& scratch, size_t rows, const PackedWeights& weights)
      : weights_(weights),
        rows_(rows),
        strip_bytes_(weights.depth() / Encoding::kStepInputs * kStripStepBytes),
        data_(scratch.take<std::byte>(ceil_div(rows, Engine::kRows) * strip_bytes_)),
        scales_(scratch.take<RowScale>(rows)) {}

  size_t rows() const { return rows_; }
  const PackedWeights& weights() const { return weights_; }
  RowScale scale(size_t row) const { return scales_[row]; }

  std::byte* at(size_t row, size_t input) const {
    return data_ + row / Engine::kRows * strip_bytes_ +
           input / Encoding::kStepInputs * kStripStepBytes +
           row % Engine::kRows * Encoding::kStepBytes;
  }

  // Encodes source(row), a pointer to weights().inputs floats, for every row.
  template <class Source>
  void fill(const Source& source, Norm norm, const Executor& executor) {
    run_in_order(executor, ceil_div(rows_, Engine::kRows), [&](size_t strip) {
      Scratch scratch;
      auto* values = scratch.take<float>(weights_.depth());
      const Range rows = Range{0, rows_}.piece(strip * Engine::kRows, Engine::kRows);
      for (size_t row = rows.begin; row < rows.end; ++row) fill_row(row, source(row), norm, values);
    });
  }

  // Encodes whole steps of a row whose `values` already hold the input scales.
  void fill_part(size_t row, Range inputs, const float* values) const
    requires Encoding::kElementwise
  {
    Encoding::encode(values, inputs.size(), at(row, inputs.begin), kStripStepBytes);
    if (inputs.begin == 0) scales_[row] = {};
  }

 private:
  void fill_row(size_t row, const float* x, Norm norm, float* values) {
    const size_t inputs = weights_.inputs;
    const size_t depth = weights_.depth();
    const float* input_scales = weights_.input_scales;
    if (norm.gain != nullptr) {
      const Floats factor = splat(inverse_rms(x, inputs, norm.epsilon));
      for_each_slot(inputs, [&](auto at) {
        at.store(at.load(x) * factor * (at.load(norm.gain) * at.load(input_scales)), values);
      });
    } else {
      for_each_slot(inputs, [&](auto at) { at.store(at.load(x) * at.load(input_scales), values); });
    }
    std::memset(values + inputs, 0, (depth - inputs) * sizeof(float));
    if (weights_.format == WeightFormat::kInt8) rotate(values, depth);
    scales_[row] = Encoding::encode(values, depth, at(row, 0), kStripStepBytes);
  }

  const PackedWeights& weights_;
  size_t rows_;
  size_t strip_bytes_;
  std::byte* data_;
  RowScale* scales_;
};

}  // namespace amx::AMX_BACKEND
