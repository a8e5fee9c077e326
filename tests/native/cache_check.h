// Threads that share a small key-value cache, with a stand-in for a model: a token's "keys" are a
// hash of its row up to there. Whatever a run finds in the cache must then be its own rows' hashes.
#pragma once

#include <random>
#include <vector>

#include "cache/kv_cache.h"
#include "kernels/error.h"
#include "kernels/key_path.h"
#include "kernels/thread_pool.h"

namespace amx::check {

class CacheClient {
 public:
  static constexpr Heads kHeads{1, 1, 1};
  static constexpr size_t kLayers = 2;
  static constexpr size_t kRows = 3;
  static constexpr size_t kLongest = 130;
  static constexpr PlanRules kRules{
      .vocab_size = 2, .max_length = kLongest, .pooling = Pooling::kMarked};

  CacheClient(std::shared_ptr<KvCache> cache, unsigned seed)
      : cache_(std::move(cache)), random_(seed) {}

  void step() {
    change_rows();
    const Batch batch{{ids_[0], kRows, kLongest},
                      {mask_[0], kRows, kLongest},
                      {},
                      {logits_mask_[0], kRows, kLongest}};
    KvCache::Run run(cache_, static_cast<Keep>(random_() % 3));
    std::vector<RowStart> starts = find_row_starts(batch, kRules);
    PagePlan pages;
    run.read(starts, pages);
    const TokenPlan plan = plan_tokens(batch, kRules, starts);
    run.write(starts, plan, {}, pages);
    for (size_t layer = 0; layer < kLayers; ++layer) {
      if (random_() % 10 == 0) return;  // The run fails halfway.
      run_layer(layer, starts, plan, pages);
      std::this_thread::yield();
    }
    run.commit();
  }

 private:
  // Rows mostly grow. Now and then one goes back, or starts as a copy of another.
  void change_rows() {
    for (size_t row = 0; row < kRows; ++row) {
      size_t& length = lengths_[row];
      if (row > 0 && random_() % 8 == 0) std::copy_n(ids_[row - 1], kLongest, ids_[row]);
      const size_t kept = random_() % 6 == 0 ? random_() % (length + 1) : length;
      length = std::min(kLongest, kept + random_() % 12);
      const size_t marked = random_() % 6;
      for (size_t column = 0; column < kLongest; ++column) {
        if (column + 3 >= kept) ids_[row][column] = random_() % 5 == 0;
        mask_[row][column] = column < length;
        logits_mask_[row][column] = column < length && column + marked >= length;
      }
    }
  }

  float key(size_t layer, size_t row, size_t column) const {
    size_t hash = layer + 1;
    for (size_t i = 0; i <= column; ++i) hash = (hash * 31 + ids_[row][i] + 1) % 16777213;
    return static_cast<float>(hash);
  }

  void run_layer(size_t layer, std::span<const RowStart> starts, const TokenPlan& plan,
                 const PagePlan& pages) const {
    std::vector<float> keys(plan.ids.size());
    for (size_t row = 0; row < kRows; ++row) {
      size_t column = starts[row].cached;
      for (const int32_t token : plan.tokens_of(row)) keys[token] = key(layer, row, column++);
    }
    const KvPages memory = cache_->layer(layer);
    const auto slots = [&](size_t page) { return reinterpret_cast<float*>(memory.head(page, 0)); };
    for (const auto [token, page] : pages.stores)
      slots(page)[slot_of(plan.columns[token])] = keys[token];
    for (const auto [from, to, end] : pages.copies)
      std::copy_n(slots(from), slot_of(end), slots(to));

    const Plan tree{.parents = plan.parents,
                    .columns = plan.columns,
                    .starts = pages.starts,
                    .block_table = pages.block_table};
    for (size_t row = 0; row < kRows; ++row) {
      if (plan.tokens_of(row).empty()) continue;
      const auto last = static_cast<size_t>(plan.tokens_of(row).back());
      const KeyPath path(tree, 0, {last, last + 1});
      require(path.size() == lengths_[row], "a path has ", path.size(), " tokens");
      for (size_t i = 0; i < path.size(); ++i) {
        const float found =
            i < path.cached() ? slots(path.page(i))[slot_of(i)] : keys[path.token(i)];
        require(found == key(layer, row, i), "token ", i, " of a row has another's keys");
      }
    }
  }

  std::shared_ptr<KvCache> cache_;
  std::mt19937 random_;
  size_t lengths_[kRows] = {};
  int64_t ids_[kRows][kLongest] = {};
  int64_t mask_[kRows][kLongest] = {};
  int64_t logits_mask_[kRows][kLongest] = {};
};

inline void check_cache(unsigned seed) {
  const size_t pages = 1 + seed * 7 % 30;
  const size_t capacity = tokens_in(pages);
  const size_t budget = pages * CacheClient::kLayers * PageLayout{CacheClient::kHeads.size}.bytes();
  const auto cache = std::make_shared<KvCache>(budget);
  cache->add_planner(CacheClient::kRules);
  cache->add_layers(CacheClient::kHeads, CacheClient::kLayers);

  const size_t threads = 1 + seed % 3;
  ThreadPool(threads).for_each(threads, [&](size_t thread) {
    CacheClient client(cache, 3 * seed + thread);
    for (int step = 0; step < 60; ++step) client.step();
  });
  const KvCache::Stats stats = cache->stats();
  require(stats.hits > 0 && stats.held <= capacity && stats.bytes <= budget, "it has ", stats.hits,
          " hits, and holds ", stats.held, " tokens in ", stats.bytes, " bytes");

  // No page is lost: one row can still take them all.
  const std::vector<int64_t> ones(capacity, 1);
  const std::vector<int64_t> zeros(capacity, 0);
  const Matrix<const int64_t> row{ones.data(), 1, capacity};
  const Batch batch{row, row, {}, {zeros.data(), 1, capacity}};
  const PlanRules rules{.vocab_size = 2, .max_length = capacity, .pooling = Pooling::kMarked};
  for (int attempt = 0; attempt < 2; ++attempt) {  // The first may have to pin a page to copy it.
    KvCache::Run run(cache, Keep::kAll);
    std::vector<RowStart> starts = find_row_starts(batch, rules);
    PagePlan planned;
    run.read(starts, planned);
    run.write(starts, plan_tokens(batch, rules, starts), {}, planned);
    run.commit();
  }
  require(pages == 1 || cache->stats().held == capacity, "it can hold only ", cache->stats().held,
          " tokens of ", capacity);
}

}  // namespace amx::check
