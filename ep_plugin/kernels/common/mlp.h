// Norm, up (and gate) with the activation, down, and the residual.
#pragma once

#include "kernels/common/linear.h"

namespace amx::AMX_BACKEND {

// Turns the first GEMM's sums into the hidden channels that the second one reads.
class HiddenChannels {
 public:
  HiddenChannels(Scratch& scratch, const MlpJob& job)
      : gated_(job.up.gated), activation_(job.activation) {
    if (job.up_bias == nullptr) return;
    auto* bias = scratch.take<float>(job.up.columns());
    std::fill_n(bias, job.up.columns(), 0.0F);
    for (size_t first = 0; first < job.up.outputs; first += kTileColumns) {
      const size_t count = std::min(kTileColumns, job.up.outputs - first);
      std::copy_n(job.up_bias + first, count, bias + column_of(first));
      if (gated_) {
        std::copy_n(job.up_bias + job.up.outputs + first, count,
                    bias + column_of(first) + kTileColumns);
      }
    }
    bias_ = bias;
  }

  size_t columns_per_channel() const { return gated_ ? 2 : 1; }
  Range channels(Range columns) const {
    return gated_ ? Range{columns.begin / 2, columns.end / 2} : columns;
  }

  // One vector, from `channel` on.
  template <class Sum>
  HWY_INLINE Floats operator()(const GemmRow<Sum>& sums, size_t channel) const {
    const auto biased = [&](size_t column) {
      return bias_ != nullptr ? sums[column] + load(bias_ + column) : sums[column];
    };
    const size_t column = column_of(channel);
    const Floats activated = activate(activation_, biased(column));
    return gated_ ? activated * biased(column + kTileColumns) : activated;
  }

 private:
  size_t column_of(size_t channel) const {
    return gated_ ? channel / kTileColumns * kPanelColumns + channel % kTileColumns : channel;
  }

  bool gated_;
  Activation activation_;
  const float* bias_ = nullptr;  // in the order of the packed columns
};

// With no scale to find first, the hidden channels go from the epilogue straight into the next
// operand.
template <class Engine>
void up_directly(const Operand<Engine>& x, const HiddenChannels& compute, Operand<Engine>& hidden,
                 const Context& context) {
  constexpr size_t kStep = Engine::Encoding::kStepInputs;
  const float* input_scales = hidden.weights().input_scales;
  const auto prefetch_row = [&](size_t row, Range columns) {
    const Range channels = compute.channels(columns);
    for (size_t first = channels.begin; first < channels.end; first += kStep)
      prefetch(hidden.at(row, first));
  };
  const auto finish_row = [=, &hidden](const auto sums) {
    const auto [begin, end] = compute.channels(sums.columns);
    for (size_t first = begin; first < end; first += kStep) {
      float values[kStep];
      for (size_t i = 0; i < kStep; i += kLanes) {
        const size_t channel = first + i;
        store(channel < end ? compute(sums, channel) * load(input_scales + channel) : splat(0),
              values + i);
      }
      hidden.fill_part(sums.row, {first, first + kStep}, values);
    }
  };
  gemm(x, {0, x.weights().columns()}, compute.columns_per_channel() * kStep, context,
       Epilogue{prefetch_row, finish_row});
}

template <class Engine>
void up_through_buffer(const Operand<Engine>& x, const HiddenChannels& compute,
                       Operand<Engine>& hidden, const Context& context) {
  const Range all{0, x.weights().columns()};
  const size_t width = compute.channels(all).size();
  const size_t stride = spread_stride<float>(width);
  Scratch scratch;
  const Matrix<float> values{scratch.take<float>(x.rows() * stride), x.rows(), width, stride};
  const auto prefetch_row = [&](size_t row, Range columns) {
    const Range channels = compute.channels(columns);
    prefetch(values[row] + channels.begin, channels.size());
  };
  const auto finish_row = [values, compute](const auto sums) {
    const auto [begin, end] = compute.channels(sums.columns);
    float* row = values[sums.row];
    for (size_t i = begin; i < end; i += kLanes) store(compute(sums, i), row + i);
  };
  gemm(x, all, kPanelColumns, context, Epilogue{prefetch_row, finish_row});
  hidden.fill([&](size_t row) { return values[row]; }, {}, context.executor);
}

template <class Engine>
void mlp(const MlpJob& job, const Context& context) {
  for_each_slab(job.x.rows, [&](Range slab) {
    Scratch scratch;
    Operand<Engine> x(scratch, slab.size(), job.up);
    Operand<Engine> hidden(scratch, slab.size(), job.down);
    const HiddenChannels compute(scratch, job);
    x.fill([&](size_t row) { return job.x[slab.begin + row]; }, job.norm, context.executor);
    if constexpr (Engine::Encoding::kElementwise) {
      // A rotation needs whole rows.
      job.down.is_rotated() ? up_through_buffer(x, compute, hidden, context)
                            : up_directly(x, compute, hidden, context);
    } else {
      up_through_buffer(x, compute, hidden, context);
    }
    project(hidden, slab.begin,
            {.x = {},
             .weights = job.down,
             .bias = job.down_bias,
             .residual = job.residual,
             .out = job.out},
            context);
  });
}

}  // namespace amx::AMX_BACKEND
