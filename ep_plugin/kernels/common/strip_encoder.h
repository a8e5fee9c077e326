// Norms rows of activations and encodes them for an engine, in one trip through the cache.
#pragma once

#include <algorithm>

#include "kernels/common/engine.h"
#include "kernels/common/operand.h"
#include "kernels/common/rotation.h"

namespace amx::AMX_BACKEND {

// Each row's norm is a long chain of dependent steps, so a few rows take each step side by side.
inline constexpr size_t kRowsAtOnce = 4;

// Does to some rows what packing did to the weights, in reverse, but for the rotation. Calls
// write(row, value), where value(slot) gives the row's inputs.
inline void scale_rows(const Input& shared_input, Range rows, const PackedWeights& weights,
                       const auto& write) {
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
    const float* later = input.x[std::min(row + rows.size(), input.x.count - 1)];
    float* kept = input.normed.is_given() ? input.normed[row] : nullptr;
    const auto scaled = [=](auto at, Floats value) {
      kept == x ? prefetch_to_write(later + at.index) : prefetch(later + at.index);
      return value * at.load(input_scales);
    };
    if (!input.norm.is_given()) {
      write(row, [=](auto at) { return scaled(at, at.load(x)); });
    } else {
      write(row, [=, norm = input.norm, moments = moments[row - rows.begin]](auto at) {
        const Floats value = normed(at, x, norm, moments);
        if (kept != nullptr) at.store(value, kept);
        return scaled(at, value);
      });
    }
  }
}

inline AMX_KERNEL void prepare_rows(const Input& input, Range rows, const PackedWeights& weights,
                                    Matrix<float> out) {
  const size_t inputs = weights.inputs;
  scale_rows(input, rows, weights, [&](size_t row, const auto& value) {
    float* values = out[row - rows.begin];
    for_each_slot(inputs, [&](auto at) { at.store(value(at), values); });
    if (inputs < out.columns) std::fill(values + inputs, values + out.columns, 0.0F);
    if (weights.is_rotated()) rotate(values, out.columns);
  });
}

// Tiles of bf16 need no scale for a row, so they are written as the row is normed.
inline AMX_KERNEL void encode_tile_rows(const Input& input, Range rows, const Operand& x) {
  const size_t inputs = x.weights().inputs;
  scale_rows(input, rows, x.weights(), [&](size_t row, const auto& value) {
    std::byte* to = x.tile_row(row, 0);
    for (size_t step = 0; step < x.weights().steps(); ++step)
      prefetch_to_write(to + step * kStepBytes + 2 * kTileRowBytes);  // two rows on
    store_tile_rows<true>(inputs, value, to);
  });
}

template <GemmEngine Engine>
inline constexpr bool kTakesBf16Tiles =
    Engine::kUsesTiles && std::is_same_v<typename Engine::Encoding, Bf16Encoding>;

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
      if constexpr (kTakesBf16Tiles<Engine>) {
        encode_tile_rows(input, some, x);
        continue;
      }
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
