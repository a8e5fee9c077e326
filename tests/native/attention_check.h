// Attention on trees of tokens, and from the cache.
#pragma once

#include <numeric>
#include <utility>

#include "draws.h"
#include "reference.h"

namespace amx::check {

// One row, as a plan.
struct Chain {
  explicit Chain(size_t tokens) : counting(tokens + 1) {
    std::iota(counting.begin(), counting.end(), -1);
  }

  Plan plan(bool causal) const {
    return {std::span(counting).first(counting.size() - 1), std::span(counting).subspan(1), causal};
  }

  std::vector<int32_t> counting;
};

// Pages in which NaN lies wherever nothing is stored, and a block table that lists them in any
// order.
class RandomPages {
 public:
  RandomPages(Trial& trial, const Heads& heads, size_t count)
      : trial_(trial), heads_(heads), table_(count) {
    const size_t bytes = heads.keys * PageLayout{heads.size}.bytes();
    const Matrix<float> memory = trial.blank(count, bytes / sizeof(float));
    std::memset(memory.data, 0xff, count * bytes);
    pages_ = {reinterpret_cast<std::byte*>(memory.data), count, bytes, {heads.size}};
    std::iota(table_.begin(), table_.end(), 0);
    std::shuffle(table_.begin(), table_.end(), std::mt19937(trial.seed()));
  }

  const KvPages& pages() const { return pages_; }
  std::span<const int32_t> table() const { return table_; }

  // As a cache comes to hold a row: in several runs, one of which branches off in a page. That one
  // takes the table's last.
  void store(Matrix<const float> kv, size_t first_entry) {
    for (size_t cached = 0, end = 0; cached < kv.rows; cached = end) {
      end = std::min(kv.rows, cached + trial_.size(trial_.toss() ? 3 : 150));
      const std::vector<int32_t> before = table_;
      std::vector<PageCopy> copies;
      if (int32_t& page = table_[first_entry + page_of(cached)];
          slot_of(cached) > 0 && trial_.toss()) {
        copies.push_back({page, table_.back(), static_cast<int32_t>(cached)});
        std::swap(page, table_.back());
      }
      std::vector<TokenStore> stores;
      for (size_t i = cached; i < end; ++i)
        stores.push_back({static_cast<int32_t>(i - cached), table_[first_entry + page_of(i)]});

      std::vector<int32_t> parents = Chain(end - cached - 1).counting;
      if (cached > 0) parents[0] = parent_for_start(0);
      const Chain whole(end);
      const CachedStart start{static_cast<int32_t>(cached), static_cast<int32_t>(first_entry)};
      const int64_t no_query = 0;
      trial_.run_plainly(AttentionJob{.q = {nullptr, 0, heads_.query_width()},
                                      .kv = {kv[cached], end - cached, kv.columns},
                                      .attention = {.heads = heads_, .pages = pages_},
                                      .plan = {.parents = parents,
                                               .columns = whole.plan(true).columns.subspan(cached),
                                               .cacheable = true,
                                               .starts = {&start, 1},
                                               .block_table = before,
                                               .stores = stores,
                                               .copies = copies},
                                      .query_rows = &no_query,
                                      .out = {}});
    }
  }

 private:
  Trial& trial_;
  Heads heads_;
  KvPages pages_;
  std::vector<int32_t> table_;
};

// A forest whose trees branch about `forks` times in all or, unless it is causal, as many rows.
class RandomTree {
 public:
  RandomTree(Trial& trial, size_t tokens, size_t forks, bool causal,
             std::span<const CachedStart> starts)
      : parents_(tokens, 1), columns_(tokens, 1) {
    const size_t padding = trial.toss() ? trial.between(0, tokens / 2) : 0;
    const size_t attended = tokens - padding;
    int32_t* parents = parents_.data;
    int32_t* columns = columns_.data;
    for (size_t i = 0; i < tokens; ++i) {
      const auto any_before = [&](size_t end) {
        return static_cast<int32_t>(trial.between(0, end)) - 1;
      };
      if (i >= attended) {  // Padding, in about three gaps.
        parents[i] =
            i == attended || trial.between(0, padding) < 2 ? any_before(attended) : parents[i - 1];
      } else if (i > 0 && trial.between(0, tokens) >= forks) {
        parents[i] = static_cast<int32_t>(i) - 1;
      } else if (causal && trial.toss()) {
        parents[i] = any_before(i);
      } else {
        parents[i] =
            starts.empty() ? kNoParent : parent_for_start(trial.between(0, starts.size() - 1));
      }

      const int32_t parent = parents[i];
      const auto hole = static_cast<int32_t>(trial.between(0, 40) == 0 ? trial.size(30) : 0);
      columns[i] = hole;
      if (parent >= 0) columns[i] += columns[parent] + 1;
      if (parent < kNoParent) columns[i] += starts[start_of_parent(parent)].tokens;
      if (i > attended && parent == parents[i - 1]) {
        columns[i] = columns[i - 1] + 1 + hole;
      } else if (i >= attended && !causal && parent >= 0 && parents[parent] == kNoParent) {
        columns[i] -= static_cast<int32_t>(trial.between(0, 60));  // before the row's start
      }
      // Padding lies before the token that follows its parent.
      if (i >= attended && !causal && parent >= 0 && parent + size_t{1} < attended &&
          parents[parent + 1] == parent)
        columns[i] = std::min(columns[i], columns[parent + 1]);
    }
    places_.resize(padding);
    std::iota(places_.begin(), places_.end(), attended);
    plan = {parents_.values(), columns_.values(), causal, padding, {places_.data(), padding, 1}};
    plan.starts = starts;
  }

  Plan plan;

 private:
  Guarded<int32_t> parents_;
  Guarded<int32_t> columns_;
  std::vector<int32_t> places_;
};

inline AttentionSpec draw_attention(Trial& trial, const Heads& heads) {
  // Scores with a deviation of 2: a few keys take most of the weight, so a wrong one shows.
  return {.heads = heads,
          .scale = static_cast<float>(2 / std::sqrt(heads.size)),
          .window = trial.toss() ? trial.size(150) : 0,
          .padding_sees_keys = trial.between(0, 5) > 0};
}

inline void check_attention(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const Heads heads = draw_heads(trial, most);
  const bool causal = trial.toss();
  const bool cacheable = causal && trial.seed() % 3 > 0;

  constexpr size_t kLongest = 300;
  constexpr size_t kPages = pages_for(kLongest);
  RandomPages pages(trial, heads, 2 * kPages + 1);
  std::vector<Matrix<const float>> cached;
  std::vector<CachedStart> starts;
  for (size_t entry = 0; cacheable && entry < 2 * kPages; entry += kPages) {
    pages.store(cached.emplace_back(trial.random(trial.size(kLongest), heads.kv_width())), entry);
    starts.push_back(
        {static_cast<int32_t>(trial.between(1, cached.back().rows)), static_cast<int32_t>(entry)});
  }
  RandomTree tree(trial, tokens, 3, causal, starts);
  tree.plan.cacheable = cacheable;
  tree.plan.block_table = pages.table();

  AttentionSpec spec = draw_attention(trial, heads);
  spec.pages = pages.pages();
  const Guarded<int64_t> buckets(2 * trial.between(0, 90) + 1, 1, [&] {
    return static_cast<int64_t>(trial.between(0, kBuckets - 1));
  });
  if (heads.queries == heads.keys && trial.between(0, 3) > 0) {
    spec.relative = {
        {buckets.data, buckets.rows},
        trial.random_or_none(kBuckets, heads.queries, 0.5),
        trial.random_or_none(kBuckets, heads.query_width(), 0.5),
        cacheable ? Matrix<float>{} : trial.random_or_none(kBuckets, heads.query_width(), 0.5)};
  }
  const Guarded<int64_t> picked = draw_query_rows(trial, tokens);
  const size_t queries = picked.rows > 0 ? picked.rows : tokens;
  const AttentionJob job{.q = trial.random(queries, heads.query_width()),
                         .kv = trial.random(tokens, heads.kv_width()),
                         .attention = spec,
                         .plan = tree.plan,
                         .query_rows = picked.rows > 0 ? picked.data : nullptr,
                         .out = trial.blank(queries, heads.query_width())};
  trial.run(job, {job.out});
  Trial::expect(job.out, 2 * attention_noise(trial, job.plan),
                [&](size_t row) { return reference::attention(job, cached, row); });
}

// A few queries after a cached start must get the bits that they get among all those of their row.
inline void check_decoding(Trial& trial) {
  const size_t tokens =
      trial.toss() ? trial.size(70) : 128 * trial.between(1, 2) + trial.between(0, 40);
  const size_t kv_heads = trial.between(1, 2);
  const Heads heads{kv_heads * trial.between(1, trial.toss() ? 2 : 9), kv_heads,
                    trial.size(tokens > 70 ? 40 : 130)};
  const Matrix<float> q = trial.random(tokens, heads.query_width());
  const Matrix<float> kv = trial.random(tokens, heads.kv_width());
  // Outlier channels, and among them queries so large that int16 leaves them to fp32.
  for (size_t i = trial.between(0, 3); i > 0; --i) {
    const size_t channel = trial.between(0, kv.columns - 1);
    for (size_t row = 0; row < tokens; ++row) kv[row][channel] *= 40;
  }
  for (size_t i = 0; i < tokens; ++i)
    q[trial.between(0, tokens - 1)][trial.between(0, q.columns - 1)] *= 100;
  Chain chain(tokens);
  const bool causal = trial.seed() % 4 != 3;
  AttentionJob job{q,
                   kv,
                   draw_attention(trial, heads),
                   chain.plan(causal),
                   nullptr,
                   trial.blank(tokens, q.columns)};
  job.plan.cacheable = causal;
  trial.run(job, {job.out});
  const Matrix<float> prefilled = job.out;

  RandomPages pages(trial, heads, pages_for(tokens) + 1);
  pages.store(kv, 0);
  job.attention.pages = pages.pages();
  job.plan.block_table = pages.table();
  const Chain whole(tokens);
  for (const size_t most : {1, 1, 2, 4, 9, 30}) {
    const size_t count = trial.between(1, std::min(most, tokens));
    const size_t first = trial.toss() ? tokens - count : trial.between(0, tokens - count);
    const size_t cached = !causal ? 0 : trial.toss() ? first : trial.between(0, first);
    const CachedStart start{static_cast<int32_t>(cached), 0};
    const Guarded<int64_t> picked(count, 1);
    std::iota(picked.data, picked.data + picked.rows, first - cached);
    chain.counting[0] = cached > 0 ? parent_for_start(0) : kNoParent;
    job.q = {q[first], count, q.columns};
    job.kv = {kv[cached], tokens - cached, kv.columns};
    job.plan.parents = std::span(chain.counting).first(tokens - cached);
    job.plan.columns = whole.plan(causal).columns.subspan(cached);
    job.plan.starts = {&start, 1};
    job.query_rows = picked.data;
    job.out = trial.blank(count, q.columns);
    trial.run(job, {job.out});
    require(std::memcmp(job.out[0], prefilled[first], count * q.columns * sizeof(float)) == 0,
            "the bits change for ", count, " queries from ", first, ", with ", cached,
            " tokens cached and a window of ", job.attention.window);
  }
}

}  // namespace amx::check
