// Attention, as tasks: each is one KV head of a run of queries, or of tokens that the cache keeps.
//
// A back end's scheme has attend(HeadPath, queries), the Rounding of its pages, a ThreadState, and
// kTakesBf16: whether it would rather have its inputs in bf16.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/common/attention/keyless.h"
#include "kernels/common/attention/pages.h"

namespace amx::AMX_BACKEND {

template <class Scheme>
void attend_to_keys(const Attending& job, const Context& context) {
  constexpr size_t kTaskQueries = 1024;  // Enough to repay staging their keys and values.
  const Plan& plan = job.plan;
  const size_t kv_heads = job.spec.heads.keys;
  const size_t group = job.spec.heads.queries / kv_heads;
  const std::vector<Range> queries =
      query_runs(plan, job.spec, job.queries, ceil_div(kTaskQueries, group));
  const std::vector<Range> stores = store_runs(plan, kTaskQueries);

  const auto attend = [&](Range run, Range heads) {
    const size_t first = job.queries[run.begin];
    const KeyPath path(plan, job.spec.window, {first, first + run.size()});
    Scratch scratch;
    const std::span list(scratch.take<Query>(run.size() * group), run.size() * group);
    for (size_t kv_head = heads.begin; kv_head < heads.end; ++kv_head) {
      auto query = list.begin();
      for (size_t i = 0; i < run.size(); ++i) {
        for (size_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          *query++ = {static_cast<uint32_t>(run.begin + i), static_cast<uint32_t>(first + i),
                      static_cast<uint32_t>(head)};
        }
      }
      Scheme::attend({job, path, kv_head}, list);
    }
  };
  const auto keep = [&](Range run, Range heads) {
    const std::span tokens = plan.stores.subspan(run.begin, run.size());
    const size_t first = tokens.front().token;
    const KeyPath path(plan, 0, {first, first + run.size()});
    for (size_t kv_head = heads.begin; kv_head < heads.end; ++kv_head)
      store_tokens<typename Scheme::Rounding>({job, path, kv_head}, tokens);
  };

  // A gate stops a thread only between runs of tasks, and in a long row one task is long enough.
  constexpr int32_t kLongRow = 2048;
  const bool has_long_row =
      std::ranges::any_of(plan.columns, [](int32_t at) { return at > kLongRow; });
  // A row's two kinds of task read the same tokens, so they lie side by side.
  const size_t pairs = std::max(queries.size(), stores.size());
  TaskQueue queue(pairs, kv_heads, has_long_row && job.queries.count > kv_heads ? 1 : kv_heads);
  queue.serve(context.executor, [&](Range first) {
    [[maybe_unused]] const typename Scheme::ThreadState state;
    for (std::optional<Range> tasks = first; tasks; tasks = queue.take()) {
      const size_t run = tasks->begin / kv_heads;
      const Range heads{tasks->begin - run * kv_heads, tasks->end - run * kv_heads};
      if (run < queries.size()) attend(queries[run], heads);
      if (run < stores.size()) keep(stores[run], heads);
    }
  });
}

// The plan's copies are left to the caller.
template <class Scheme>
void attention(const Attending& job, const Context& context) {
  attend_to_keys<Scheme>(job, context);
  const std::vector<KeylessRow> rows = KeylessRow::find(job);
  if (job.spec.keyless == Keyless::kSoftmax) {
    for (const KeylessRow& row : rows)
      row.answer_by_softmax(
          [&](const Attending& whole) { attend_to_keys<Scheme>(whole, context); });
  } else {
    share_out(context.executor, rows.size(), 1,
              [&](Range run) { rows[run.begin].answer_without_scores(); });
  }
}

}  // namespace amx::AMX_BACKEND
