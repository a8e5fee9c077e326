// Norm, gate and up with SiLU, down, and the residual.
#pragma once

#include "kernels/common/linear.h"

namespace amx::AMX_BACKEND {

// silu(gate) * up, for the channels from `channel` on.
template <class Sum>
HWY_INLINE Floats gated(const ProductRow<Sum>& product, size_t channel) {
  const size_t gate = channel / kTileColumns * kPanelColumns + channel % kTileColumns;
  return silu(product[gate]) * product[gate + kTileColumns];
}

// With no scale to find first, the gated values go from the epilogue straight into the next
// operand.
template <class Engine>
void gate_directly(const Operand<Engine>& x, Operand<Engine>& hidden, const Context& context) {
  constexpr size_t kStep = Engine::Encoding::kStepInputs;
  const float* input_scales = hidden.weights().input_scales;
  const auto expect = [&](size_t row, Range columns) {
    for (size_t first = columns.begin / 2; first < columns.end / 2; first += kStep)
      prefetch(hidden.at(row, first));
  };
  const auto finish = [&](const auto product) {
    const size_t end = product.columns.end / 2;
    for (size_t first = product.columns.begin / 2; first < end; first += kStep) {
      float values[kStep];
      for (size_t i = 0; i < kStep; i += kLanes) {
        const size_t channel = first + i;
        store(channel < end ? gated(product, channel) * load(input_scales + channel) : splat(0),
              values + i);
      }
      hidden.fill_part(product.row, {first, first + kStep}, values);
    }
  };
  gemm(x, {0, x.weights().columns()}, 2 * kStep, context, Epilogue{expect, finish});
}

template <class Engine>
void gate_through_buffer(const Operand<Engine>& x, Operand<Engine>& hidden,
                         const Context& context) {
  const size_t channels = x.weights().columns() / 2;
  const size_t stride = spread_stride<float>(channels);
  Scratch scratch;
  const Matrix<float> values{scratch.take<float>(x.rows() * stride), x.rows(), channels, stride};
  const auto expect = [&](size_t row, Range columns) {
    prefetch(values[row] + columns.begin / 2, columns.size() / 2);
  };
  const auto finish = [&](const auto product) {
    float* row = values[product.row];
    for (size_t i = product.columns.begin / 2; i < product.columns.end / 2; i += kLanes) {
      store(gated(product, i), row + i);
    }
  };
  gemm(x, {0, 2 * channels}, kPanelColumns, context, Epilogue{expect, finish});
  hidden.fill([&](size_t row) { return values[row]; }, {}, context.executor);
}

template <class Engine>
void gated_mlp(const GatedMlpJob& job, const Context& context) {
  for_each_slab(job.x.rows, [&](Range slab) {
    Scratch scratch;
    Operand<Engine> x(scratch, slab.size(), job.gate_up);
    Operand<Engine> hidden(scratch, slab.size(), job.down);
    x.fill([&](size_t row) { return job.x[slab.begin + row]; }, job.norm, context.executor);
    if constexpr (Engine::Encoding::kElementwise) {
      // int8 weights need whole rows, to rotate them.
      job.down.format == WeightFormat::kBf16 ? gate_directly(x, hidden, context)
                                             : gate_through_buffer(x, hidden, context);
    } else {
      gate_through_buffer(x, hidden, context);
    }
    project(hidden, slab.begin, {.x = {}, .weights = job.down, .residual = job.x, .out = job.out},
            context);
  });
}

}  // namespace amx::AMX_BACKEND
