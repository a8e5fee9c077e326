// The part that some layers of one node have in the session's two caches: its owner's, and its own
// for a template's fixed start.
#pragma once

#include <atomic>
#include <memory>

#include "cache/kv_cache.h"
#include "ops/operator.h"
#include "ops/plan_tensor.h"

namespace amx {

class CacheShare {
 public:
  // `shape` is the Heads or the RecurrenceShape of each layer.
  CacheShare(const Attributes& attributes, const auto& shape, size_t count)
      : count_(count),
        owners_(join_cache(attributes.cache(), shape)),
        prefix_(join_cache(attributes.session()->prefix_cache(), shape)) {}

  // Both are empty without a cache.
  KvPages pages(size_t layer, const PlanTensor& plan) const {
    const auto& [cache, first_layer] = plan.uses_prefix ? prefix_ : owners_;
    return cache ? cache->layer(first_layer + layer) : KvPages();
  }
  States states(size_t layer, const PlanTensor& plan) const {
    const auto& [cache, first_layer] = plan.uses_prefix ? prefix_ : owners_;
    return cache ? cache->states(first_layer + layer) : States();
  }

  // Calls run(plan). Of the runs that bring a template's fixed start, only one makes these stores.
  template <class Run>
  void follow(PlanTensor plan, auto Plan::* stores, const Run& run) const {
    if (!plan.uses_prefix || (plan.*stores).empty()) return run(plan);
    if (has_stored_prefix_.exchange(true)) {
      plan.*stores = {};
      return run(plan);
    }
    try {
      run(plan);
    } catch (...) {
      has_stored_prefix_ = false;
      throw;
    }
    prefix_.cache->prefix_stored_in(count_);
  }

 private:
  struct Share {
    std::shared_ptr<KvCache> cache;
    size_t first_layer;
  };

  Share join_cache(std::shared_ptr<KvCache> cache, const auto& shape) const {
    const size_t first = cache ? cache->add_layers(shape, count_) : 0;
    return {std::move(cache), first};
  }

  size_t count_;
  Share owners_;
  Share prefix_;
  mutable std::atomic<bool> has_stored_prefix_ = false;
};

}  // namespace amx
