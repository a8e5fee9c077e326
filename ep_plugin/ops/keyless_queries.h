// Padding from which the mask hides every key. What a softmax then gives depends on the number that
// the original graph hides a key with, and may draw on every place of the row, attended or not.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/key_path.h"
#include "ops/machine.h"
#include "ops/plan_tensor.h"

namespace amx {

enum class Keyless : uint8_t {
  kZeros,    // Minus infinity, with the NaN tidied away.
  kMean,     // A number so low that it swallows the scores.
  kSoftmax,  // One that leaves them their differences, as if there were no mask.
};

class KeylessQueries {
 public:
  KeylessQueries(const AttentionJob& job, const PlanTensor& plan) : job_(job) {
    if (plan.padding == 0) return;
    const std::vector<size_t> places = plan.places_of_padding();
    const size_t width = plan.places.columns;
    for (size_t query = 0; query < job.q.rows; ++query) {
      if (sees_a_key(job, query)) continue;
      const size_t place = places[job.token_of(query) - (job.kv.rows - job.padding)];
      const std::span tokens(plan.places[place / width], width);
      if (rows_.empty() || rows_.back().tokens.data() != tokens.data())
        rows_.emplace_back().tokens = tokens;
      rows_.back().queries.push_back(query);
      rows_.back().columns.push_back(static_cast<int64_t>(place % width));
    }
  }

  bool empty() const { return rows_.empty(); }

  void answer(Keyless keyless, const Machine& machine, OrtKernelContext* context) const {
    if (keyless == Keyless::kSoftmax) {
      for (const Row& row : rows_) attend_to_all(row, machine, context);
      return;
    }
    SessionExecutor(context).for_each(rows_.size(), [&](size_t index) {
      const Row& row = rows_[index];
      const std::vector<float> values =
          keyless == Keyless::kMean ? mean_values(row) : std::vector<float>(values_width());
      for (const size_t query : row.queries) give_each_head(values, job_.out[query]);
    });
  }

 private:
  struct Row {
    std::span<const int32_t> tokens;  // of each place
    std::vector<size_t> queries;
    std::vector<int64_t> columns;  // of those queries
  };

  size_t values_width() const { return job_.kv.columns / 2; }

  std::vector<float> mean_values(const Row& row) const {
    std::vector<float> mean(values_width());
    const float share = 1 / static_cast<float>(row.tokens.size());
    for (const int32_t token : row.tokens) {
      const float* values = job_.kv[token] + mean.size();
      for (size_t i = 0; i < mean.size(); ++i) mean[i] += share * values[i];
    }
    return mean;
  }

  void give_each_head(const std::vector<float>& values, float* out) const {
    const auto [heads, kv_heads, size] = job_.heads;
    for (size_t head = 0; head < heads; ++head)
      out = std::copy_n(&values[head / (heads / kv_heads) * size], size, out);
  }

  static std::vector<float> gather(Matrix<const float> from, const auto& rows) {
    std::vector<float> gathered;
    for (const size_t row : rows)
      gathered.insert(gathered.end(), from[row], from[row] + from.columns);
    return gathered;
  }

  void attend_to_all(const Row& row, const Machine& machine, OrtKernelContext* context) const {
    const std::vector<float> q = gather(job_.q, row.queries);
    const std::vector<float> kv = gather(job_.kv, row.tokens);
    std::vector<float> out(q.size());
    std::vector<int32_t> chain(row.tokens.size() + 1);  // Each place's parent is the one before.
    std::iota(chain.begin(), chain.end(), kNoParent);
    const AttentionJob job{.q = {q.data(), row.queries.size(), job_.q.columns},
                           .kv = {kv.data(), row.tokens.size(), job_.kv.columns},
                           .parents = chain.data(),
                           .columns = chain.data() + 1,
                           .query_rows = row.columns.data(),
                           .heads = job_.heads,
                           .scale = job_.scale,
                           .causal = false,
                           .relative = job_.relative,
                           .out = {out.data(), row.queries.size(), job_.q.columns}};
    machine.run(job, context);
    for (size_t i = 0; i < row.queries.size(); ++i)
      std::copy_n(job.out[i], job.out.columns, job_.out[row.queries[i]]);
  }

  const AttentionJob& job_;
  std::vector<Row> rows_;
};

}  // namespace amx
