// Norms rows of activations and encodes them for an engine, in one trip through the cache.
#pragma once

#include <algorithm>

#include "kernels/common/engine.h"
#include "kernels/common/operand.h"
#include "kernels/common/rotation.h"

namespace amx::AMX_BACKEND {

// Each row's norm is a long chain of dependent steps, so a few rows take each step side by side.
inline constexpr size_t kRowsAtOnce = 4;

// Does to some rows what packing did to the weights, in reverse.
inline AMX_KERNEL void prepare_rows(const Input& shared_input, Range rows,
                                    const PackedWeights& weights, Matrix<float> out) {
  const Input input = shared_input;  // A copy, which no store can alias.
  const size_t inputs = weights.inputs;
  const float* input_scales = weights.input_scales;
  Moments moments[kRowsAtOnce];
  for (size_t i = 0; i < rows.size() && input.norm.is_given() && input.norm.centres; ++i)
    moments[i].find_mean(input.x[rows.begin + i], inputs);
  for (size_t i = 0; i < rows.size() && input.norm.is_given(); ++i)
    moments[i].find_factor(input.x[rows.begin + i], inputs, input.norm.epsilon);

  for (size_t row = rows.begin; row < rows.end; ++row) {
    const float* x = input.x[row];
    const float* later = input.x[std::min(row + out.rows, input.x.count - 1)];
    float* values = out[row - rows.begin];
    const auto put = [=](auto at, Floats value) {
      prefetch(later + at.index);
      at.store(value * at.load(input_scales), values);
    };
    if (!input.norm.is_given()) {
      for_each_slot(inputs, [&](auto at) { put(at, at.load(x)); });
    } else {
      float* normed = input.normed.is_given() ? input.normed[row] : nullptr;
      for_each_normed(x, inputs, input.norm, moments[row - rows.begin], [&](auto at, Floats value) {
        if (normed != nullptr) at.store(value, normed);
        put(at, value);
      });
    }
    if (inputs < out.columns) std::fill(values + inputs, values + out.columns, 0.0F);
    if (weights.is_rotated()) rotate(values, out.columns);
  }
}

template <GemmEngine Engine>
void encode_strips(const Input& input, const Operand& x, Range strips) {
  using Encoding = Engine::Encoding;
  constexpr size_t kEncodedStepBytes = Engine::kMr * Encoding::kStepBytes;
  const size_t depth = x.weights().depth();
  const size_t steps = depth / Encoding::kStepInputs;
  Scratch scratch;
  // Wider rows would push each other out of L1.
  const size_t at_once = std::clamp<size_t>(2048 / depth, 1, kRowsAtOnce);
  const Matrix<float> values{scratch.take<float>(at_once * depth), at_once, depth};
  auto* plain =
      ArrangesStrips<Engine> ? scratch.take<std::byte>(steps * kEncodedStepBytes) : nullptr;
  for (size_t strip = strips.begin; strip < strips.end; ++strip) {
    const Range rows = Range{0, x.rows()}.piece(strip * Engine::kMr, Engine::kMr);
    std::byte* encoded = ArrangesStrips<Engine> ? plain : x.strip(strip);
    for (size_t first = rows.begin; first < rows.end; first += at_once) {
      const Range some = rows.piece(first, at_once);
      prepare_rows(input, some, x.weights(), values);
      for (size_t row = first; row < some.end; ++row) {
        x.scales()[row] = Encoding::encode(values[row - first], depth,
                                           encoded + (row - rows.begin) * Encoding::kStepBytes,
                                           kEncodedStepBytes);
      }
    }
    if constexpr (ArrangesStrips<Engine>)
      Engine::arrange(encoded, rows.size(), steps, x.strip(strip));
  }
}

}  // namespace amx::AMX_BACKEND
