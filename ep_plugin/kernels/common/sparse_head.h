// SPLADE's head. The GEMM's epilogue pools each text's tokens, so their logits are never stored.
#pragma once

#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <iterator>
#include <vector>

#include "kernels/common/operand.h"
#include "kernels/common/row_wise.h"

namespace amx::AMX_BACKEND {

// Unlike the instruction, it keeps a NaN on either side: a broken model must not look sparse.
HWY_INLINE Floats larger(Floats a, Floats b) {
  return hn::IfThenElse(hn::Or(a > b, hn::IsNaN(a)), a, b);
}

// log(1 + x), `count` times over, for x that is not negative. Most of a sparse vector is zeros.
HWY_INLINE Floats saturate(Floats x, size_t count) {
  if (hn::AllTrue(kF32, x == splat(0))) return x;
  for (size_t i = 0; i < count; ++i) x = hn::IfThenElse(hn::IsFinite(x), hn::Log1p(kF32, x), x);
  return x;
}

// Folds each token's logits into the row of its text. A maximum is left to be saturated afterwards.
class PoolingEpilogue final : public EpilogueOf<PoolingEpilogue> {
 public:
  // `texts` has the output row of each token.
  PoolingEpilogue(const SparseHeadJob& job, Rows<float> texts) : job_(job), texts_(texts) {}

  template <class Sum>
  void finish_block(const Sums<Sum>& sums, Overlap<Sum>& overlap) const {
    const size_t size = std::min(sums.columns.end, job_.out.columns) - sums.columns.begin;
    if (job_.pooling == SparsePooling::kMax) {
      return with_usual<kPanelColumns>(size, [&](auto usual) {
        pool(sums, overlap, usual, [](Floats so_far, Floats y) { return larger(y, so_far); });
      });
    }
    pool(sums, overlap, size, [count = job_.logarithms](Floats so_far, Floats y) {
      return so_far + saturate(larger(y, splat(0)), count);
    });
  }

 private:
  template <class Sum>
  void pool(const Sums<Sum>& sums, Overlap<Sum>& overlap, size_t size, const auto& fold) const {
    const Rows<float> texts = texts_;  // A copy, which no store of a result can alias.
    const size_t first = sums.columns.begin;
    const float* bias = job_.bias != nullptr ? job_.bias + first : nullptr;
    for (size_t row = sums.rows.begin; row < sums.rows.end; ++row) {
      const auto logits = sums[row];
      float* out = texts[row] + first;
      const float* later =
          texts[std::min(row + sums.rows_ahead, texts.count - 1)] + first + sums.columns_ahead;
      for_each_slot(size, [&](auto at) {
        prefetch_to_write(later + at.index);
        const Floats y = bias != nullptr ? logits.plus(at.index, at.load(bias)) : logits[at.index];
        at.store(fold(at.load(out), y), out);
      });
      overlap.advance(size);
    }
  }

  const SparseHeadJob& job_;
  Rows<float> texts_;
};

class OneThread final : public Executor {
 public:
  size_t threads() const override { return 1; }

 private:
  void run(size_t count, void (*call)(const void*, size_t), const void* task) const override {
    for (size_t i = 0; i < count; ++i) call(task, i);
  }
};

// Threads share out the vocabulary, and each runs a GEMM of its own. So no two write to one result,
// and a sum meets its tokens in order.
inline void pool_logits(const Operand& x, const PoolingEpilogue& epilogue, const Context& context) {
  constexpr size_t kMostPanels = 64;
  const size_t panels = x.weights().panels();
  const size_t longest = std::min(kMostPanels, ceil_div(panels, 4 * context.executor.threads()));
  const OneThread thread;
  const Context alone{thread, context.tuning, context.pipes, context.caches.of_one_thread()};
  share_out(context.executor, panels, longest, [&](Range run) {
    x.multiply({run.begin * kPanelColumns, run.end * kPanelColumns}, kPanelColumns, alone,
               epilogue);
  });
}

inline AMX_KERNEL void saturate_row(float* row, size_t size, size_t count) {
  for_each_slot(size, [=](auto at) { at.store(saturate(at.load(row), count), row); });
}

inline void sparse_head(const SparseHeadJob& job, const Kernels& kernels) {
  std::vector<int64_t> tokens;
  std::vector<int64_t> owners;
  for (size_t text = 0; text < job.rows.rows; ++text) {
    std::copy_if(job.rows[text], job.rows[text] + job.rows.columns, std::back_inserter(tokens),
                 [](int64_t token) { return token >= 0; });
    owners.resize(tokens.size(), static_cast<int64_t>(text));
  }
  const Input input{{job.x, tokens.data(), tokens.size()}};
  const Rows<float> texts{job.out, owners.data(), owners.size()};
  const size_t width = job.out.columns;

  // A maximum that starts from zero is also the ReLU.
  for_each_row(job.out.rows, kernels, [&](size_t row) { std::fill_n(job.out[row], width, 0.0F); });
  for_each_slab(tokens.size(), [&](Range slab) {
    Scratch scratch;
    const Operand x = kernels.operand(scratch, slab.size(), job.weights);
    x.fill(input.part(slab), kernels);
    pool_logits(x, PoolingEpilogue(job, texts.part(slab)), kernels);
  });
  if (job.pooling != SparsePooling::kMax) return;
  for_each_row(job.out.rows, kernels,
               [&](size_t row) { saturate_row(job.out[row], width, job.logarithms); });
}

}  // namespace amx::AMX_BACKEND
