// The attention of one node's layers: what its attributes say, and its share of the caches.
#pragma once

#include <span>
#include <vector>

#include "ops/cache_share.h"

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

  // Calls run(plan).
  void follow(const PlanTensor& plan, const auto& run) const {
    share_.follow(plan, &Plan::stores, run);
  }

 private:
  AttentionSpec spec_;
  std::vector<size_t> windows_;
  bool knows_padding_;
  bool knows_keyless_;
  CacheShare share_;
};

}  // namespace amx
