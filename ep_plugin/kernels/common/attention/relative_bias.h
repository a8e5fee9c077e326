// The term of a score that depends only on the distance from query to key, as in MPNet and ALiBi.
//
// It is laid out by the key's column minus the query's. Neighbouring keys then find their entries
// side by side, and one unaligned load does the work of a gather.
#pragma once

#include <algorithm>
#include <numbers>
#include <span>

#include "kernels/common/attention/engine.h"

namespace amx::AMX_BACKEND {

class RelativeBias {
 public:
  RelativeBias(Scratch& scratch, const HeadPath& head, std::span<const Query> queries, Range reach)
      : head_(head) {
    const RelativePositions& relative = head.job.spec.relative;
    const auto distance = [&](Query query, size_t key) {
      return relative.clamp(head.path.column(key) - head.job.plan.columns[query.token]);
    };
    // A vector to spare at each end, so that clamping a load's start clamps all its lanes.
    least_ = distance(queries.back(), reach.begin) - kSpare;
    most_ = distance(queries.front(), reach.end - 1);
    by_distance_ = scratch.take<float>(most_ + kSpare - least_);
    for (int32_t at = least_; at < most_ + kSpare; ++at) {
      by_distance_[at - least_] =
          relative.bias[relative.bucket(at)][head.kv_head] * std::numbers::log2e_v<float>;
    }
  }

  // `scores` is that of a Meeting.
  AMX_KERNEL void add(std::span<const Query> strip, Range keys, float* scores) const {
    const bool has_hole = head_.path.has_hole();
    for (size_t key = keys.begin; key < keys.end; key += kLanes, scores += kLanes) {
      int32_t columns[kLanes];
      for (size_t i = 0; i < (has_hole ? kLanes : 1); ++i)
        columns[i] = head_.path.column(std::min(key + i, keys.end - 1));
      for (size_t query = 0; query < strip.size(); ++query) {
        const int32_t own = head_.job.plan.columns[strip[query].token];
        const Floats bias = has_hole ? gathered(hn::LoadU(kI32, columns) - hn::Set(kI32, own))
                                     : adjacent(columns[0] - own);
        store(load(scores + query * kKeyBlock) + bias, scores + query * kKeyBlock);
      }
    }
  }

 private:
  static constexpr auto kSpare = static_cast<int32_t>(kLanes);

  Floats adjacent(int32_t first) const {
    return load(by_distance_ + (std::clamp(first, least_, most_) - least_));
  }

  Floats gathered(Ints distances) const {
    const Ints least = hn::Set(kI32, least_);
    return hn::GatherIndex(kF32, by_distance_,
                           hn::Clamp(distances, least, hn::Set(kI32, most_)) - least);
  }

  const HeadPath& head_;
  int32_t least_;  // the distance that the table begins with
  int32_t most_;
  float* by_distance_;
};

}  // namespace amx::AMX_BACKEND
