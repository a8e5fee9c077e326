// The terms of a score that depend on the distance from query to key: MPNet's bias, and DeBERTa's
// products of content with position.
//
// Each is laid out by the key's column minus the query's. Neighbouring keys then find their entries
// side by side, and one unaligned load does the work of a gather.
#pragma once

#include <algorithm>
#include <numbers>
#include <span>

#include "kernels/common/attention/engine.h"

namespace amx::AMX_BACKEND {

class RelativeScores {
 public:
  // For the keys in `reach`, and `most` of the queries at a time.
  RelativeScores(Scratch& scratch, const HeadPath& head, std::span<const Query> queries,
                 Range reach, size_t most)
      : head_(head),
        size_(head.size()),
        reach_(reach),
        columns_(scratch.take<int32_t>(most)),
        q_(scratch.take<float>(most * size_)) {
    const AttentionSpec& spec = head.job.spec;
    const RelativePositions& relative = spec.relative;
    const auto farthest = static_cast<int32_t>(relative.buckets.size() / 2);
    const auto distance = [&](Query query, size_t key) {
      return std::clamp(head.path.column(key) - head.job.plan.columns[query.token], -farthest,
                        farthest);
    };
    // A vector to spare at each end, so that clamping a load's start clamps all its lanes.
    least_ = distance(queries.back(), reach.begin) - kSpare;
    most_ = distance(queries.front(), reach.end - 1);
    const size_t width = most_ + kSpare - least_;
    stride_ = spread_stride<float>(width);

    const auto lay_out = [&](Matrix<const float> terms, size_t count, float factor) -> float* {
      if (terms.data == nullptr) return nullptr;
      auto* table = scratch.take<float>(count * stride_);
      for (size_t i = 0; i < width; ++i) {
        const int32_t at = std::clamp(least_ + static_cast<int32_t>(i), -farthest, farthest);
        const float* from = terms[relative.buckets[farthest + at]] + head.kv_head * count;
        for (size_t k = 0; k < count; ++k) table[k * stride_ + i] = from[k] * factor;
      }
      return table;
    };
    bias_ = lay_out(relative.bias, 1, std::numbers::log2e_v<float>);
    keys_ = lay_out(relative.keys, size_, head.job.q.is_bf16 ? 1 : query_factor(spec));
    queries_ = lay_out(relative.queries, size_, query_factor(spec));
    if (queries_ != nullptr) transpose_keys(scratch);
  }

  void set_query(size_t index, Query query, HeadRow row) const {
    columns_[index] = head_.job.plan.columns[query.token];
    if (keys_ != nullptr) row.copy_to(q_ + index * size_, size_);
  }

  // `scores` is that of a Meeting.
  AMX_KERNEL void add(Range strip, Range keys, float* scores) const {
    const bool has_hole = head_.path.has_hole();
    for (size_t key = keys.begin; key < keys.end; key += kLanes, scores += kLanes) {
      int32_t columns[kLanes];
      for (size_t i = 0; i < (has_hole ? kLanes : 1); ++i)
        columns[i] = head_.path.column(std::min(key + i, keys.end - 1));
      for (size_t query = strip.begin; query < strip.end; ++query) {
        float* score = scores + (query - strip.begin) * kKeyBlock;
        if (has_hole) {
          const Ints offsets = hn::LoadU(kI32, columns) - hn::Set(kI32, columns_[query] + least_);
          const Ints at = hn::Clamp(offsets, hn::Zero(kI32), hn::Set(kI32, most_ - least_));
          add_terms(query, key, score,
                    [&](const float* row) { return hn::GatherIndex(kF32, row, at); });
        } else {
          const int32_t at = std::clamp(columns[0] - columns_[query], least_, most_) - least_;
          add_terms(query, key, score, [&](const float* row) { return load(row + at); });
        }
      }
    }
  }

 private:
  static constexpr auto kSpare = static_cast<int32_t>(kLanes);

  void transpose_keys(Scratch& scratch) {
    const size_t count = round_up(reach_.size(), kLanes);
    k_ = scratch.take<float>(count * size_);
    for (size_t key = 0; key < count; ++key) {
      const HeadRow row = head_.row(std::min(reach_.begin + key, reach_.end - 1), false);
      float* to = k_ + round_down(key, kLanes) * size_ + key % kLanes;
      for (size_t i = 0; i < size_; ++i) to[i * kLanes] = row[i];
    }
  }

  // look_up(row of a table) gives each key's entry.
  template <class LookUp>
  void add_terms(size_t query, size_t key, float* score, const LookUp& look_up) const {
    Floats by_query = bias_ != nullptr ? look_up(bias_) : splat(0);
    Floats by_key = load(score);
    const size_t channels = keys_ != nullptr || queries_ != nullptr ? size_ : 0;
    const size_t first = (key - reach_.begin) * size_;
    for (size_t i = 0; i < channels; ++i) {
      if (keys_ != nullptr)
        by_query = hn::MulAdd(splat(q_[query * size_ + i]), look_up(keys_ + i * stride_), by_query);
      if (queries_ != nullptr)
        by_key = hn::MulAdd(load(k_ + first + i * kLanes), look_up(queries_ + i * stride_), by_key);
    }
    store(by_query + by_key, score);
  }

  const HeadPath& head_;
  size_t size_;
  Range reach_;
  int32_t* columns_;    // [query]
  float* q_;            // [query][channel]
  float* k_ = nullptr;  // [vector of keys][channel][key]
  int32_t least_;       // the distance that a table's rows begin with
  int32_t most_;
  size_t stride_;
  const float* bias_;     // [distance]
  const float* keys_;     // [channel][distance]
  const float* queries_;  // [channel][distance]
};

}  // namespace amx::AMX_BACKEND
