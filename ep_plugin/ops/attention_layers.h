// The attention of one node's layers: what its attributes say, and its share of the caches.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "cache/kv_cache.h"
#include "ops/operator.h"
#include "ops/plan_tensor.h"

namespace amx {

inline constexpr Attribute kScaleAttribute{"scale", AttributeType::kFloat};
inline constexpr Attribute kPaddingAttribute{"padding_sees_keys", AttributeType::kInt, kOptional};
inline constexpr Attribute kKeylessAttribute{"keyless", AttributeType::kString, kOptional};

class AttentionLayers {
 public:
  // A window for each layer; 0 is none.
  AttentionLayers(const Attributes& attributes, std::vector<size_t> windows);

  size_t count() const { return windows_.size(); }
  const Heads& heads() const { return spec_.heads; }

  // Throws unless the layer can follow the plan for these queries, or for all tokens if null.
  AttentionSpec spec(size_t layer, const RelativePositions& relative, const PlanTensor& plan,
                     std::span<const int64_t> query_rows) const;

  // Calls run(plan). Of the runs that bring a template's fixed start, only one stores it.
  template <class Run>
  void follow(PlanTensor plan, const Run& run) const {
    if (!plan.uses_prefix || plan.stores.empty()) return run(plan);
    if (has_stored_prefix_.exchange(true)) {
      plan.stores = {};
      return run(plan);
    }
    try {
      run(plan);
    } catch (...) {
      has_stored_prefix_ = false;
      throw;
    }
    prefix_.cache->prefix_stored_in(count());
  }

 private:
  struct Share {
    std::shared_ptr<KvCache> cache;
    size_t first_layer;
  };
  Share share_of(std::shared_ptr<KvCache> cache) const;

  AttentionSpec spec_;
  std::vector<size_t> windows_;
  bool knows_padding_;
  bool knows_keyless_;
  Share owners_;
  Share prefix_;
  mutable std::atomic<bool> has_stored_prefix_ = false;
};

}  // namespace amx
