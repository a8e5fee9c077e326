// The activations of one GEMM, encoded for an engine, in strips of Engine::kMr rows.
#pragma once

#include <cstring>

#include "kernels/backend.h"
#include "kernels/common/engine.h"
#include "kernels/common/rotation.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

template <class Engine>
class Operand {
  using Encoding = Engine::Encoding;
  static constexpr size_t kEncodedStepBytes = Engine::kMr * Encoding::kStepBytes;

 public:
  Operand(Scratch& scratch, size_t rows, const PackedWeights& weights)
      : weights_(weights),
        rows_(rows),
        steps_(weights.depth() / Encoding::kStepInputs),
        data_(
            scratch.take<std::byte>(ceil_div(rows, Engine::kMr) * Engine::kPlanes * plane_bytes())),
        scales_(scratch.take<RowScale>(rows)) {}

  size_t rows() const { return rows_; }
  size_t plane_bytes() const { return steps_ * Engine::kStripStepBytes; }
  const PackedWeights& weights() const { return weights_; }
  RowScale scale(size_t row) const { return scales_[row]; }

  // In the first plane.
  std::byte* at(size_t row, size_t input) const {
    return data_ + row / Engine::kMr * Engine::kPlanes * plane_bytes() +
           input / Encoding::kStepInputs * Engine::kStripStepBytes +
           row % Engine::kMr * Encoding::kStepBytes;
  }

  // Encodes source(row), a pointer to weights().inputs floats, for every row.
  template <class Source>
  void fill(const Source& source, Norm norm, const Executor& executor) {
    constexpr size_t kRunRows = 64;
    const size_t strips = ceil_div(rows_, Engine::kMr);
    share_out(executor, strips, kRunRows / Engine::kMr, [&](Range run) {
      Scratch scratch;
      auto* values = scratch.take<float>(weights_.depth());
      auto* plain =
          ArrangesStrips<Engine> ? scratch.take<std::byte>(steps_ * kEncodedStepBytes) : nullptr;
      for (size_t strip = run.begin; strip < run.end; ++strip) {
        const Range rows = Range{0, rows_}.piece(strip * Engine::kMr, Engine::kMr);
        std::byte* encoded = ArrangesStrips<Engine> ? plain : at(rows.begin, 0);
        for (size_t row = rows.begin; row < rows.end; ++row) {
          prepare(source(row), source(std::min(row + 1, rows_ - 1)), norm, values);
          scales_[row] = Encoding::encode(values, weights_.depth(),
                                          encoded + (row - rows.begin) * Encoding::kStepBytes,
                                          kEncodedStepBytes);
        }
        if constexpr (ArrangesStrips<Engine>)
          Engine::arrange(encoded, rows.size(), steps_, at(rows.begin, 0));
      }
    });
  }

  // Encodes whole steps of a row whose `values` already hold the input scales.
  void fill_part(size_t row, Range inputs, const float* values) const
    requires Encoding::kElementwise
  {
    Encoding::encode(values, inputs.size(), at(row, inputs.begin), kEncodedStepBytes);
    if (inputs.begin == 0) scales_[row] = {};
  }

 private:
  // Does to a row what packing did to the weights, in reverse.
  AMX_KERNEL void prepare(const float* x, const float* next_x, Norm norm, float* values) const {
    const size_t inputs = weights_.inputs;
    const size_t depth = weights_.depth();
    const float* input_scales = weights_.input_scales;
    if (norm.gain != nullptr) {
      const Floats factor = splat(inverse_rms(x, inputs, norm.epsilon));
      for_each_slot(inputs, [&](auto at) {
        prefetch(next_x + at.index);
        at.store(at.load(x) * factor * (at.load(norm.gain) * at.load(input_scales)), values);
      });
    } else {
      for_each_slot(inputs, [&](auto at) {
        prefetch(next_x + at.index);
        at.store(at.load(x) * at.load(input_scales), values);
      });
    }
    std::memset(values + inputs, 0, (depth - inputs) * sizeof(float));
    if (weights_.is_rotated()) rotate(values, depth);
  }

  const PackedWeights& weights_;
  size_t rows_;
  size_t steps_;
  std::byte* data_;
  RowScale* scales_;
};

}  // namespace amx::AMX_BACKEND
