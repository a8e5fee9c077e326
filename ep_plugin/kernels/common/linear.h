// A GEMM with bias, activation and residual.
#pragma once

#include "kernels/common/gemm.h"

namespace amx::AMX_BACKEND {

// The GEMM of `x`, which holds the job's rows from `first_row` on.
template <class Engine>
void project(const Operand<Engine>& x, size_t first_row, const LinearJob& job,
             const Context& context) {
  const size_t outputs = job.out.columns;
  const auto prefetch_row = [&](size_t row, Range columns) {
    prefetch(job.out[first_row + row] + columns.begin, columns.size());
    if (job.residual.data != nullptr)
      prefetch(job.residual[first_row + row] + columns.begin, columns.size());
  };
  const auto finish_row = [&](const auto sums) {
    const size_t row = first_row + sums.row;
    const size_t first = sums.columns.begin;
    const float* bias = job.bias != nullptr ? job.bias + first : nullptr;
    const float* residual = job.residual.data != nullptr ? job.residual[row] + first : nullptr;
    const Activation activation = job.activation;
    float* out = job.out[row] + first;
    for_each_slot(std::min(sums.columns.end, outputs) - first, [&](auto at) {
      Floats y = sums[first + at.index];
      if (bias != nullptr) y += at.load(bias);
      y = activate(activation, y);
      if (residual != nullptr) y += at.load(residual);
      at.store(y, out);
    });
  };
  gemm(x, {0, outputs}, kPanelColumns, context, Epilogue{prefetch_row, finish_row});
}

template <class Engine>
void linear(const LinearJob& job, const Context& context) {
  for_each_slab(job.x.rows, [&](Range slab) {
    Scratch scratch;
    Operand<Engine> x(scratch, slab.size(), job.weights);
    x.fill([&](size_t row) { return job.x[slab.begin + row]; }, {}, context.executor);
    project(x, slab.begin, job, context);
  });
}

}  // namespace amx::AMX_BACKEND
