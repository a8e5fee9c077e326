// Padding from which the mask hides every key. What the original graph gives there may draw on
// every place of the row, attended or not.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/common/attention/job.h"

namespace amx::AMX_BACKEND {

class KeylessRow {
 public:
  // Each row of the batch that has such queries.
  static std::vector<KeylessRow> find(const Attending& job) {
    const Plan& plan = job.plan;
    std::vector<KeylessRow> rows;
    if (plan.padding == 0) return rows;
    const std::vector<size_t> places = plan.places_of_padding();
    const size_t width = plan.places.columns;
    for (size_t query = 0; query < job.queries.count; ++query) {
      const size_t token = job.queries[query];
      if (sees_a_key(plan, job.spec, token)) continue;
      const size_t place = places[token - (plan.tokens() - plan.padding)];
      const std::span tokens(plan.places[place / width], width);
      if (rows.empty() || rows.back().tokens_.data() != tokens.data())
        rows.push_back({job, tokens});
      rows.back().queries_.push_back(query);
      rows.back().columns_.push_back(static_cast<int64_t>(place % width));
    }
    return rows;
  }

  // Zeros, or the mean of the values.
  void answer_without_scores() const {
    const auto [heads, kv_heads, size] = job_.spec.heads;
    std::vector<float> mean(kv_heads * size);
    std::vector<float> values(size);
    const float share = 1 / static_cast<float>(tokens_.size());
    for (size_t head = 0; head < kv_heads && job_.spec.keyless == Keyless::kMean; ++head) {
      for (const int32_t token : tokens_) {
        job_.kv.row(token, kv_heads + head).copy_to(values.data(), size);
        for (size_t i = 0; i < size; ++i) mean[head * size + i] += share * values[i];
      }
    }
    write([&, group = heads / kv_heads, size = size](size_t /*query*/, size_t head) {
      return &mean[head / group * size];
    });
  }

  // attend(job) runs attention on a row without padding.
  void answer_by_softmax(const auto& attend) const {
    const Heads heads = job_.spec.heads;
    Scratch scratch;
    std::vector<int32_t> chain(tokens_.size() + 1);  // Each place's parent is the one before.
    std::iota(chain.begin(), chain.end(), kNoParent);
    const Plan plan{std::span(chain).first(tokens_.size()), std::span(chain).subspan(1), false};
    AttentionSpec spec = job_.spec;
    spec.window = 0;
    const Matrix<float> out{scratch.take<float>(queries_.size() * heads.query_width()),
                            queries_.size(), heads.query_width()};
    attend(Attending{spec,
                     plan,
                     gather(scratch, job_.q, queries_, heads.queries),
                     gather(scratch, job_.kv, tokens_, 2 * heads.keys),
                     {columns_.data(), columns_.size()},
                     {out}});
    write([&](size_t query, size_t head) { return out[query] + head * heads.size; });
  }

 private:
  KeylessRow(const Attending& job, std::span<const int32_t> tokens) : job_(job), tokens_(tokens) {}

  HeadArray gather(Scratch& scratch, const HeadArray& from, const auto& rows, size_t heads) const {
    const HeadArray to =
        HeadArray::take(scratch, rows.size(), heads, job_.spec.heads.size, from.is_bf16);
    for (size_t head = 0; head < heads; ++head) {
      for (size_t i = 0; i < rows.size(); ++i)
        std::memcpy(to.at(i, head), from.at(rows[i], head), to.token_stride);
    }
    return to;
  }

  // result(query, head) gives the channels.
  void write(const auto& result) const {
    for (size_t i = 0; i < queries_.size(); ++i) {
      for (uint32_t head = 0; head < job_.spec.heads.queries; ++head) {
        job_.out.store({static_cast<uint32_t>(queries_[i]), 0, head}, job_.spec.heads.size,
                       [from = result(i, head)](auto at) { return at.load(from); });
      }
    }
  }

  const Attending& job_;
  std::span<const int32_t> tokens_;  // of each place
  std::vector<size_t> queries_;
  std::vector<int64_t> columns_;  // of those queries
};

}  // namespace amx::AMX_BACKEND
