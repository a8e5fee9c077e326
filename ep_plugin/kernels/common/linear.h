// A product with bias, activation and residual.
#pragma once

#include "kernels/common/gemm.h"

namespace amx::AMX_BACKEND {

// The product of `x`, which holds the job's rows from `first_row` on.
template <class Engine>
void project(const Operand<Engine>& x, size_t first_row, const LinearJob& job,
             const Context& context) {
  const size_t outputs = job.out.columns;
  const auto expect = [&](size_t row, Range columns) {
    prefetch(job.out[first_row + row] + columns.begin, columns.size());
    if (job.residual.data != nullptr)
      prefetch(job.residual[first_row + row] + columns.begin, columns.size());
  };
  const auto finish = [&](const auto product) {
    const size_t row = first_row + product.row;
    const size_t first = product.columns.begin;
    const float* bias = job.bias != nullptr ? job.bias + first : nullptr;
    const float* residual = job.residual.data != nullptr ? job.residual[row] + first : nullptr;
    const Activation activation = job.activation;
    float* out = job.out[row] + first;
    for_each_slot(std::min(product.columns.end, outputs) - first, [&](auto at) {
      Floats y = product[first + at.index];
      if (bias != nullptr) y += at.load(bias);
      y = activate(activation, y);
      if (residual != nullptr) y += at.load(residual);
      at.store(y, out);
    });
  };
  gemm(x, {0, outputs}, kPanelColumns, context, Epilogue{expect, finish});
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
