// The terms of a score that depend on the distance from query to key: MPNet's bias, and DeBERTa's
// products of content with position.
//
// Each is laid out by the query's column minus the key's. Neighbouring queries then find their
// entries side by side, and one unaligned load does the work of a gather.
#pragma once

#include <algorithm>
#include <numbers>
#include <span>

#include "kernels/backend.h"
#include "kernels/common/attention_engine.h"

namespace amx::AMX_BACKEND {

class RelativeScores {
 public:
  // For one head, and the rows `queries` of job.q.
  RelativeScores(Scratch& scratch, const AttentionJob& job, const KeyPath& path, Range queries,
                 size_t head)
      : path_(path), size_(job.heads.size), head_(head) {
    const RelativePositions& relative = job.relative;
    const auto reach = static_cast<int32_t>(relative.buckets.size() / 2);
    const auto offset = [&](size_t query, size_t key) {
      return std::clamp(path.column_of(query) - path.column(key), -reach, reach);
    };
    // A vector to spare at each end, so that clamping a load's start clamps all its lanes.
    least_ = offset(queries.begin, path.size() - 1) - kSpare;
    most_ = offset(queries.end - 1, 0);
    const size_t width = most_ + kSpare - least_;
    stride_ = spread_stride<float>(width);

    const auto lay_out = [&](Matrix<const float> terms, size_t count, float factor) -> float* {
      if (terms.data == nullptr) return nullptr;
      auto* table = scratch.take<float>(count * stride_);
      for (size_t i = 0; i < width; ++i) {
        const int32_t distance = -std::clamp(least_ + static_cast<int32_t>(i), -reach, reach);
        const float* from = terms[relative.buckets[reach + distance]] + head * count;
        for (size_t k = 0; k < count; ++k) table[k * stride_ + i] = from[k] * factor;
      }
      return table;
    };
    constexpr float kToBase2 = std::numbers::log2e_v<float>;
    bias_ = lay_out(relative.bias, 1, kToBase2);
    keys_ = lay_out(relative.keys, size_, 1);  // The queries hold the scale already.
    queries_ = lay_out(relative.queries, size_, job.scale * kToBase2);
  }

  // Adds to one vector of scores for each of `keys`. The channels of its `lanes` are in
  // `q`. The rows of `q` and of `scores` lie `stride` apart.
  AMX_KERNEL void add(Range keys, std::span<const Lane> lanes, const float* q, float* scores,
                      size_t stride) const {
    int32_t columns[kLanes];
    for (size_t i = 0; i < kLanes; ++i) {
      columns[i] = path_.column_of(lanes[std::min(i, lanes.size() - 1)].query);
    }
    const bool has_hole = static_cast<size_t>(columns[kLanes - 1] - columns[0]) >= lanes.size();
    for (size_t key = keys.begin; key < std::min(keys.end, path_.size()); ++key, scores += stride) {
      const int32_t column = path_.column(key);
      const float* k = path_.head(key, head_);
      if (has_hole) {
        const Ints offsets = hn::LoadU(kI32, columns) - hn::Set(kI32, column + least_);
        const Ints at = hn::Clamp(offsets, hn::Zero(kI32), hn::Set(kI32, most_ - least_));
        add_terms(q, stride, k, scores,
                  [&](const float* row) { return hn::GatherIndex(kF32, row, at); });
      } else {
        const int32_t at = std::clamp(columns[0] - column, least_, most_) - least_;
        add_terms(q, stride, k, scores, [&](const float* row) { return load(row + at); });
      }
    }
  }

 private:
  static constexpr auto kSpare = static_cast<int32_t>(kLanes);

  // look_up(row of a table) gives each lane's entry.
  template <class LookUp>
  void add_terms(const float* q, size_t q_stride, const float* k, float* score,
                 const LookUp& look_up) const {
    Floats by_query = bias_ != nullptr ? look_up(bias_) : splat(0);
    Floats by_key = load(score);
    const size_t channels = keys_ != nullptr || queries_ != nullptr ? size_ : 0;
    for (size_t i = 0; i < channels; ++i) {
      if (keys_ != nullptr)
        by_query = hn::MulAdd(load(q + i * q_stride), look_up(keys_ + i * stride_), by_query);
      if (queries_ != nullptr)
        by_key = hn::MulAdd(splat(k[i]), look_up(queries_ + i * stride_), by_key);
    }
    store(by_query + by_key, score);
  }

  const KeyPath& path_;
  size_t size_;
  size_t head_;
  int32_t least_;  // the offset that a table's rows begin with
  int32_t most_;
  size_t stride_;
  const float* bias_;     // [offset]
  const float* keys_;     // [channel][offset]
  const float* queries_;  // [channel][offset]
};

}  // namespace amx::AMX_BACKEND
