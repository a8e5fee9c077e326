// Attention on the vector unit: which engine takes which query. The choice depends on that query
// and its own row, and so not on the batch.
#pragma once

#include "kernels/common/attention/fp32_engine.h"
#include "kernels/common/attention/task.h"

namespace amx::AMX_BACKEND {

// `Fast` is Int16Attention, or void where that is no faster than fp32.
template <class Fast = void>
struct VectorAttention {
  using Rounding = Int16Rounding;
  struct ThreadState {};
  static constexpr bool kTakesBf16 = false;

  static void attend(const HeadPath& head, std::span<const Query> queries) {
    const Plan& plan = head.job.plan;
    const auto stays_exact = [&](Query query) {
      constexpr size_t kFewKeys = 64;  // These do not repay their rounding.
      if (std::is_void_v<Fast> && !plan.cacheable) return true;
      return plan.causal ? head.path.index_of(query.token) < kExactTokens
                         : head.path.size() <= kFewKeys;
    };
    const size_t exact = std::ranges::partition_point(queries, stays_exact) - queries.begin();
    in_fp32(head, queries.first(exact), nullptr);
    if (exact == queries.size()) return;

    Scratch scratch;
    const Rounding rounding(scratch, head);
    if constexpr (std::is_void_v<Fast>) {
      in_fp32(head, queries.subspan(exact), &rounding);
    } else {
      const std::vector<Query> declined =
          AttentionTask<Fast>(head, queries.subspan(exact), rounding).run();
      in_fp32(head, declined, plan.cacheable ? &rounding : nullptr);
    }
  }

 private:
  static HWY_NOINLINE void in_fp32(const HeadPath& head, std::span<const Query> queries,
                                   const Rounding* rounding) {
    if (!queries.empty())
      AttentionTask<Fp32Attention>(head, queries, queries.size(), rounding).run();
  }
};

}  // namespace amx::AMX_BACKEND
