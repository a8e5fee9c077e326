// The sparse head against the reference, and each text alone against its batch.
#pragma once

#include "draws.h"
#include "reference.h"

namespace amx::check {

inline reference::Row pooled_logits(const SparseHeadJob& job, Matrix<const float> weights,
                                    size_t text) {
  reference::Row pooled(weights.rows);
  for (const int64_t token : std::span(job.rows[text], job.rows.columns)) {
    if (token < 0) continue;
    const reference::Row y = reference::product(reference::row_of(job.x, token), weights, job.bias);
    for (size_t n = 0; n < y.size(); ++n) {
      double term = std::max(y[n], 0.0);
      for (size_t i = 0; i < job.logarithms; ++i) term = std::log1p(term);
      pooled[n] = job.pooling == SparsePooling::kMax ? std::max(pooled[n], term) : pooled[n] + term;
    }
  }
  return pooled;
}

inline void check_sparse_head(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t texts = trial.size(7);
  // In any order, with repeats and with padding anywhere.
  const Guarded<int64_t> rows(texts, ceil_div(tokens * 5 / 4, texts), [&, count = tokens] {
    return trial.between(0, 4) == 0 ? -1 : static_cast<int64_t>(trial.between(0, count - 1));
  });
  const size_t outputs = trial.size(trial.toss() ? 70 : 600);
  const Weights weights = trial.random_weights(outputs, trial.size(most));
  const SparseHeadJob job{.x = trial.random(tokens, weights.plain.columns),
                          .rows = rows,
                          .weights = weights.packed,
                          .bias = trial.vector_or_none(outputs),
                          .pooling = trial.toss() ? SparsePooling::kMax : SparsePooling::kSum,
                          .logarithms = trial.between(1, 2),
                          .out = trial.blank(texts, outputs)};
  trial.run(job, {job.out});
  Trial::expect(job.out, gemm_noise(trial),
                [&](size_t text) { return pooled_logits(job, weights.plain, text); });

  const size_t text = trial.between(0, texts - 1);
  SparseHeadJob alone = job;
  alone.rows = {job.rows[text], 1, job.rows.columns};
  alone.out = trial.blank(1, outputs);
  trial.run_plainly(alone);
  require(std::memcmp(alone.out.data, job.out[text], outputs * sizeof(float)) == 0, "text ", text,
          " has other bits alone than in a batch");
}

}  // namespace amx::check
