// The jobs that stay in fp32, and treat each row on its own.
#pragma once

#include <algorithm>

#include "kernels/backend.h"
#include "kernels/common/activations.h"

namespace amx::AMX_BACKEND {

// Few enough rows stay on the calling thread, as waking another would take longer than they do.
template <class Visit>
void for_each_row(size_t rows, const Context& context, const Visit& visit) {
  constexpr size_t kTaskRows = 32;
  share_out(context.executor, ceil_div(rows, kTaskRows), 4, [&](Range tasks) {
    const size_t end = std::min(rows, tasks.end * kTaskRows);
    for (size_t row = tasks.begin * kTaskRows; row < end; ++row) visit(row);
  });
}

// out = norm(x) + residual, which may be absent
inline AMX_KERNEL void norm_row(const float* x, size_t size, Norm norm, const float* residual,
                                float* out) {
  Moments moments;
  if (norm.centres) moments.find_mean(x, size);
  moments.find_factor(x, size, norm.epsilon);
  for_each_normed(x, size, norm, moments, [=](auto at, Floats y) {
    at.store(residual != nullptr ? y + at.load(residual) : y, out);
  });
}

inline void norm_rows(Rows<const float> x, Norm norm, Rows<const float> residual, Rows<float> out,
                      const Context& context) {
  for_each_row(x.count, context, [&](size_t row) {
    norm_row(x[row], x.matrix.columns, norm, residual.is_given() ? residual[row] : nullptr,
             out[row]);
  });
}

inline AMX_KERNEL void head_block(const HeadJob& job, Range rows, Range labels) {
  for (size_t row = rows.begin; row < rows.end; ++row) {
    float* out = job.out[row] + labels.begin;
    for (size_t label = labels.begin; label < labels.end; ++label) {
      job.out[row][label] = dot(job.x[row], job.weights[label], job.x.columns) +
                            (job.bias != nullptr ? job.bias[label] : 0);
    }
    for_each_slot(labels.size(),
                  [&](auto at) { at.store(activate(job.activation, at.load(out)), out); });
  }
}

// A task's weights stay in cache while its rows go by.
inline void head(const HeadJob& job, const Context& context) {
  constexpr size_t kTaskRows = 64;
  constexpr size_t kTaskLabels = 16;
  const Range rows{0, job.x.rows};
  const Range labels{0, job.weights.rows};
  const size_t across = ceil_div(labels.end, kTaskLabels);
  share_out(context.executor, ceil_div(rows.end, kTaskRows) * across, across, [&](Range tasks) {
    for (size_t task = tasks.begin; task < tasks.end; ++task) {
      head_block(job, rows.piece(task / across * kTaskRows, kTaskRows),
                 labels.piece(task % across * kTaskLabels, kTaskLabels));
    }
  });
}

inline AMX_KERNEL void sum_tokens(const SumTokensJob& job, size_t row) {
  float* out = job.out[row];
  std::fill_n(out, job.out.columns, 0.0F);
  for (size_t column = 0; column < job.rows.columns; ++column) {
    if (job.rows[row][column] < 0) continue;
    const float* x = job.x[job.rows[row][column]];
    const Floats weight = splat(job.weights[row][column]);
    for_each_slot(job.out.columns,
                  [&](auto at) { at.store(hn::MulAdd(weight, at.load(x), at.load(out)), out); });
  }
}

inline void sum_tokens(const SumTokensJob& job, const Context& context) {
  share_out(context.executor, job.out.rows, job.out.rows, [&](Range rows) {
    for (size_t row = rows.begin; row < rows.end; ++row) sum_tokens(job, row);
  });
}

}  // namespace amx::AMX_BACKEND
