// One model's key-value cache: its memory, and the policy of what is worth keeping there. It only
// saves work, and never changes a result. Any thread may use it. See docs/cache.md.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "cache/admission_filter.h"
#include "cache/page_tree.h"
#include "cache/state_pool.h"
#include "cache/token_plan.h"
#include "kernels/backend.h"

namespace amx {

// Which of the tokens that a run computes are kept.
enum class Keep : uint8_t {
  kRepeated,  // starts that were seen before
  kNew,       // long new ones too, on probation
  kAll,       // all, as the rows will come back longer
};

class KvCache {
  struct Pins {
    PageTree::Pins pages;
    StatePool::Pins states;
  };

 public:
  // In tokens, but for `rows` and `bytes`.
  struct Stats {
    uint64_t capacity = 0;  // of one row
    uint64_t rows = 0;      // that can grow side by side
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
    // Decides what is kept. A row's share of `prefix` is, however short or new it is.
    void write(std::span<const RowStart> rows, const TokenPlan& plan, PageTree::Ids prefix,
               PagePlan& pages);
    void commit() { committed_ = true; }

   private:
    void keep_tips(const RowStart& row, std::span<const int32_t> tokens, PagePlan& pages);
    bool keep_state(const RowStart& row, std::span<const int32_t> tokens, size_t length,
                    StatePool::Rank rank, PagePlan& pages);

    std::shared_ptr<KvCache> cache_;
    Keep keep_;
    Pins pins_;
    bool committed_ = false;
  };

  explicit KvCache(size_t budget_bytes) : budget_bytes_(budget_bytes) {}
  ~KvCache();

  // The model describes itself before the cache's first use. These return the first one's number
  // among the layers of its kind.
  size_t add_layers(const Heads& heads, size_t count);
  size_t add_layers(const RecurrenceShape& shape, size_t count);
  // It holds at least `prefix` tokens, whatever its budget.
  void add_planner(const PlanRules& rules, size_t prefix = 0);

  // A cache whose runs nobody brackets can still hold a template's fixed start. That goes into
  // every plan until each layer has stored it, so a run that fails, or races another, does no harm.
  // This returns what the run must compute of it: all, or else nothing, as the rows now read it.
  PageTree::Ids read_prefix(PageTree::Ids prefix, std::span<RowStart> rows, PagePlan& pages);
  void prefix_stored_in(size_t layers);

  KvPages layer(size_t number);
  States states(size_t layer);
  // How many of a row's first tokens are here.
  size_t find(PageTree::Ids ids);
  Stats stats();

 private:
  struct Layer {
    Heads heads;
    size_t offset = 0;  // within a page
  };

  void lay_out_page();
  size_t count_states() const;
  PageTree& tree();
  bool is_recurrent() const { return !state_offsets_.empty(); }
  bool holds_prefix() const {
    return layers_with_prefix_ == layers_.size() + state_offsets_.size();
  }
  void read_starts(std::span<RowStart> rows, Pins& pins, PagePlan& pages);
  void release(Pins& pins, bool written);

  const size_t budget_bytes_;
  std::mutex mutex_;
  std::vector<Layer> layers_;
  size_t page_bytes_ = 0;
  std::vector<size_t> state_offsets_;  // of each recurrent layer, within a state
  size_t state_bytes_ = 0;
  size_t least_pages_ = 0;
  size_t planners_ = 0;
  bool model_can_reuse_ = false;
  std::optional<PageTree> tree_;
  StatePool states_{0};
  std::span<std::byte> memory_;  // the pages, and then the states
  AdmissionFilter admission_;
  Stats stats_;

  Pins prefix_pins_;
  PagePlan prefix_plan_;
  size_t layers_with_prefix_ = 0;
};

}  // namespace amx
