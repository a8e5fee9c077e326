// One model's key-value cache: its memory, and the policy of what is worth keeping there. It only
// saves work, and never changes a result. Any thread may use it. See docs/cache.md.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/page_tree.h"
#include "kernels/sightings.h"
#include "kernels/token_plan.h"

namespace amx {

// Which of the tokens that a run computes are kept.
enum class Keep : uint8_t {
  kRepeated,  // starts that were seen before
  kNew,       // long new ones too, on probation
  kAll,       // all, as the rows will come back longer
};

class KvCache {
 public:
  // In tokens, but for the last.
  struct Stats {
    uint64_t capacity = 0;
    uint64_t hits = 0;
    uint64_t misses = 0;
    uint64_t evicted = 0;
    uint64_t overflow = 0;  // that found no room under Keep::kAll
    uint64_t held = 0;
    uint64_t bytes = 0;
  };

  // One run's use of the cache: first read(), then write(), and commit() once every layer is done.
  // A run that ends without that leaves nothing behind.
  class Run {
   public:
    Run(std::shared_ptr<KvCache> cache, Keep keep) : cache_(std::move(cache)), keep_(keep) {}
    ~Run();
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;

    const KvCache& cache() const { return *cache_; }

    // Finds each row's cached start.
    void read(std::span<RowStart> rows, PagePlan& pages);
    // Decides what is kept. A row's share of `favourite` is, however short or new it is.
    void write(std::span<const RowStart> rows, const TokenPlan& plan, PageTree::Ids favourite,
               PagePlan& pages);
    void commit() { committed_ = true; }

   private:
    std::shared_ptr<KvCache> cache_;
    Keep keep_;
    PageTree::Pins pins_;
    bool committed_ = false;
  };

  explicit KvCache(size_t budget_bytes) : budget_bytes_(budget_bytes) {}
  ~KvCache();

  // The model describes itself before the cache's first use. This returns the layer's number.
  size_t add_layer(const Heads& heads, size_t encoded_page_bytes);
  void add_planner(const PlanRules& rules);

  KvPages layer(size_t number);
  // How many of a row's first tokens are here.
  size_t find(PageTree::Ids ids);
  Stats stats();

 private:
  struct Layer {
    Heads heads;
    size_t encoded_floats;
    size_t offset = 0;  // within a page
  };

  void lay_out_page();
  PageTree& tree();
  size_t page_bytes() const { return page_floats_ * sizeof(float); }

  const size_t budget_bytes_;
  std::mutex mutex_;
  std::vector<Layer> layers_;
  size_t page_floats_ = 0;
  size_t planners_ = 0;
  bool model_can_reuse_ = false;
  bool model_generates_ = false;
  std::optional<PageTree> tree_;
  float* memory_ = nullptr;
  Sightings sightings_;
  Stats stats_;
};

}  // namespace amx
