// Norm, one GEMM for Q, K and V, the heads' norms and the rotary embedding.
#pragma once

#include <numeric>

#include "kernels/common/gemm.h"

namespace amx::AMX_BACKEND {

// `rotary` holds size / 2 cosines, then the sines.
inline void norm_and_rotate(float* head, size_t size, Norm norm, const float* rotary) {
  const size_t half = size / 2;
  const Floats factor = splat(norm.gain != nullptr ? inverse_rms(head, size, norm.epsilon) : 1);
  for_each_slot(half, [&](auto at) {
    Floats a = at.load(head);
    Floats b = at.load(head + half);
    if (norm.gain != nullptr) {
      a *= factor * at.load(norm.gain);
      b *= factor * at.load(norm.gain + half);
    }
    const Floats cosine = at.load(rotary);
    const Floats sine = at.load(rotary + half);
    at.store(hn::NegMulAdd(b, sine, a * cosine), head);
    at.store(hn::MulAdd(a, sine, b * cosine), head + half);
  });
}

// The heads in `columns`, for `count` rows of x: those that `picked` lists, or else all.
template <class Engine>
void project_heads(const QkvJob& job, Range columns, const int64_t* picked, size_t count,
                   const Context& context) {
  const size_t size = job.heads.size;
  const size_t keys_begin = job.heads.query_width();
  const size_t values_begin = keys_begin + job.heads.kv_width() / 2;
  const bool rotates = job.rotary.data != nullptr;
  const auto token_of = [=](size_t row) {
    return picked != nullptr ? static_cast<size_t>(picked[row]) : row;
  };

  for_each_slab(count, [&](Range slab) {
    Scratch scratch;
    Operand<Engine> x(scratch, slab.size(), job.weights);
    x.fill([&](size_t row) { return job.x[token_of(slab.begin + row)]; }, job.norm,
           context.executor);

    // Calls visit(column, where its head goes) for each head in a piece of a row.
    const auto for_each_head = [&](size_t row, Range piece, const auto& visit) {
      const size_t end = std::min(columns.end, piece.end);
      for (size_t column = std::max(columns.begin, piece.begin); column < end; column += size) {
        visit(column, column < keys_begin ? job.q[slab.begin + row] + column
                                          : job.kv[slab.begin + row] + (column - keys_begin));
      }
    };
    const auto prefetch_row = [&](size_t row, Range piece) {
      if (rotates && piece.begin < values_begin)
        prefetch(job.rotary[token_of(slab.begin + row)], size);
      for_each_head(row, piece, [&](size_t, float* head) { prefetch(head, size); });
    };
    const auto finish_row = [&](const auto sums) {
      for_each_head(sums.row, sums.columns, [&](size_t column, float* head) {
        const float* bias = job.bias != nullptr ? job.bias + column : nullptr;
        for_each_slot(size, [&](auto at) {
          const Floats y = sums[column + at.index];
          at.store(bias != nullptr ? y + at.load(bias) : y, head);
        });
        if (column < values_begin) {
          const Norm norm = column < keys_begin ? job.query_norm : job.key_norm;
          if (rotates) {
            norm_and_rotate(head, size, norm, job.rotary[token_of(slab.begin + sums.row)]);
          } else if (norm.gain != nullptr) {
            rms_norm(head, size, norm, head);
          }
        }
      });
    };
    gemm(x, columns, std::lcm(size, kPanelColumns), context, Epilogue{prefetch_row, finish_row});
  });
}

template <class Engine>
void qkv(const QkvJob& job, const Context& context) {
  const size_t queries = job.heads.query_width();
  const size_t all = queries + job.heads.kv_width();
  if (job.query_rows == nullptr) {
    project_heads<Engine>(job, {0, all}, nullptr, job.x.rows, context);
  } else {
    project_heads<Engine>(job, {0, queries}, job.query_rows, job.q.rows, context);
    project_heads<Engine>(job, {queries, all}, nullptr, job.x.rows, context);
  }
}

}  // namespace amx::AMX_BACKEND
