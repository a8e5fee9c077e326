// Causal attention with an online softmax, around a back end's two products.
//
// Everything is transposed, with one query in each vector lane: the softmax then needs no sums
// across lanes, and no query can affect the bits of another. The lanes of a block are consecutive
// tokens times the query heads of one KV head.
//
// `Products` holds one KV head's keys and values along one path of the token tree. It has:
//
//   kQueries     the lanes of a block          kKeyUnit, kChannelUnit   what it rounds up to
//   kTaskTokens  enough queries to repay staging their keys and values
//   set_queries(q)                         takes [channel][lane]
//   score(keys, vectors, scores)           writes [key][lane]
//   set_weights(scores, key, lane, a, b)   keeps the softmax's terms of two keys, perhaps in scores
//   mix(keys, vectors, scores, out)        adds values times those terms to [channel][lane]
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/common/math.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

// Part of the result's definition: blocks count from a row's first token, and are never tuned.
inline constexpr size_t kKeyBlock = 128;

template <class Products>
class AttentionTask {
  static constexpr size_t kQueries = Products::kQueries;
  static constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

 public:
  // `queries` are rows of job.q; they belong to the last tokens of `path`, whose entries point to
  // the keys of `kv_head`.
  AttentionTask(const AttentionJob& job, Range queries, size_t kv_head,
                std::span<const float*> path)
      : job_(job),
        queries_(queries),
        group_(job.heads.queries / job.heads.keys),
        kv_head_(kv_head),
        earlier_keys_(path.size() - queries.size()),
        channels_(round_up(job.heads.size, std::max(kLanes, Products::kChannelUnit))),
        products_(scratch_, path, job.heads),
        q_(scratch_.take<float>(channels_ * kQueries)),
        scores_(scratch_.take<float>(kKeyBlock * kQueries)),
        out_(scratch_.take<float>(channels_ * kQueries)) {
    std::fill_n(q_, channels_ * kQueries, 0.0F);
  }

  void run() {
    const Range lanes{0, queries_.size() * group_};
    for (size_t first = 0; first < lanes.end; first += kQueries)
      attend(lanes.piece(first, kQueries));
  }

 private:
  void attend(Range lanes) {
    const size_t vectors = ceil_div(lanes.size(), kLanes);
    // Spare lanes repeat the last query, and its result too.
    size_t lane_offsets[kQueries];
    for (size_t i = 0; i < kQueries; ++i) {
      const size_t lane = std::min(lanes.begin + i, lanes.end - 1);
      const size_t head = kv_head_ * group_ + lane % group_;
      lane_offsets[i] = (queries_.begin + lane / group_) * job_.q.stride + head * job_.heads.size;
      visible_[i] = static_cast<int32_t>(earlier_keys_ + lane / group_ + 1);
      peak_[i] = kMinusInfinity;
      total_[i] = 0;
    }
    gather_queries(lane_offsets, vectors);

    const Range seen{0, round_up(visible_[kQueries - 1], Products::kKeyUnit)};
    for (size_t first = 0; first < seen.end; first += kKeyBlock) {
      const Range keys = seen.piece(first, kKeyBlock);
      products_.score(keys, vectors, scores_);
      for (size_t vector = 0; vector < vectors; ++vector) soften(keys, vector * kLanes);
      products_.mix(keys, vectors, scores_, out_);
    }
    scatter_results(lane_offsets, vectors);
  }

  AMX_KERNEL void gather_queries(const size_t* lane_offsets, size_t vectors) {
    const Floats scale = splat(job_.scale * std::numbers::log2e_v<float>);
    const float* q = job_.q.data;
    for (size_t lane = 0; lane < vectors * kLanes; lane += kLanes) {
      for_each_slot(job_.heads.size, [&](auto at) {
        Floats square[kLanes];
        unrolled<kLanes>([&](auto i) { square[i] = at.load(q + lane_offsets[lane + i]) * scale; });
        transpose(square);
        float* to = q_ + at.index * kQueries + lane;
        unrolled<kLanes>([&](auto i) { store(square[i], to + i * kQueries); });
      });
    }
    products_.set_queries(q_);
  }

  AMX_KERNEL void scatter_results(const size_t* lane_offsets, size_t vectors) const {
    float* out = job_.out.data;
    for (size_t lane = 0; lane < vectors * kLanes; lane += kLanes) {
      const Floats share = splat(1) / load(total_ + lane);
      for_each_slot(job_.heads.size, [&](auto at) {
        Floats square[kLanes];
        const float* from = out_ + at.index * kQueries + lane;
        unrolled<kLanes>([&](auto i) { square[i] = load(from + i * kQueries) * share; });
        transpose(square);
        unrolled<kLanes>([&](auto i) { at.store(square[i], out + lane_offsets[lane + i]); });
      });
    }
  }

  // One vector of queries takes in a block of scores. A hidden key adds an exact zero.
  AMX_KERNEL void soften(Range keys, size_t lane) {
    float* const scores = scores_ + lane;
    const Ints visible = hn::LoadU(kI32, visible_ + lane);
    for (size_t key = std::max<size_t>(keys.begin, visible_[lane]); key < keys.end; ++key) {
      float* score = scores + (key - keys.begin) * kQueries;
      const auto is_visible =
          hn::RebindMask(kF32, hn::Set(kI32, static_cast<int32_t>(key)) < visible);
      store(hn::IfThenElse(is_visible, load(score), splat(kMinusInfinity)), score);
    }

    const Floats old_peak = load(peak_ + lane);
    Floats peak = old_peak;
    for (size_t key = 0; key < keys.size(); key += 2) {
      peak = hn::Max(peak,
                     hn::Max(load(scores + key * kQueries), load(scores + (key + 1) * kQueries)));
    }
    Floats total = splat(0);
    for (size_t key = 0; key < keys.size(); key += 2) {
      const Floats a = exp2_decay(load(scores + key * kQueries) - peak);
      const Floats b = exp2_decay(load(scores + (key + 1) * kQueries) - peak);
      total += a + b;
      products_.set_weights(scores_, key, lane, a, b);
    }

    const Floats decay = exp2_decay(old_peak - peak);
    store(peak, peak_ + lane);
    store(hn::MulAdd(load(total_ + lane), decay, total), total_ + lane);
    if (keys.begin > 0 && !hn::AllTrue(kF32, old_peak == peak)) {
      float* const end = out_ + channels_ * kQueries;
      for (float* out = out_ + lane; out < end; out += kQueries) store(load(out) * decay, out);
    }
  }

  const AttentionJob& job_;
  const Range queries_;
  const size_t group_;
  const size_t kv_head_;
  const size_t earlier_keys_;
  const size_t channels_;

  Scratch scratch_;
  Products products_;
  float* q_;
  float* scores_;
  float* out_;
  int32_t visible_[kQueries] = {};  // how many keys each lane sees
  float peak_[kQueries] = {};
  float total_[kQueries] = {};
};

// Cuts the queries into runs of at most `most` tokens, each the child of the one before.
inline std::vector<Range> query_runs(const AttentionJob& job, size_t most) {
  std::vector<Range> runs;
  for (size_t row = 0; row < job.q.rows; ++row) {
    const bool follows = row > 0 && job.query_rows == nullptr &&
                         job.parents[row] == static_cast<int32_t>(job.cached_kv.rows + row - 1);
    if (!follows || runs.back().size() == most) runs.push_back({row, row});
    ++runs.back().end;
  }
  return runs;
}

// The keys of `kv_head` from the root of the tree to the token of query `row`.
inline std::vector<const float*> path_to(const AttentionJob& job, size_t row, size_t kv_head) {
  const auto cached = static_cast<int64_t>(job.cached_kv.rows);
  int64_t token =
      cached + (job.query_rows != nullptr ? job.query_rows[row] : static_cast<int64_t>(row));
  std::vector<const float*> path;
  for (; token >= cached; token = job.parents[token - cached]) {
    path.push_back(job.kv[token - cached] + kv_head * job.heads.size);
  }
  for (; token >= 0; --token) path.push_back(job.cached_kv[token] + kv_head * job.heads.size);
  std::reverse(path.begin(), path.end());
  return path;
}

template <class Products>
void attention(const AttentionJob& job, const Context& context) {
  const std::vector<Range> runs = query_runs(job, Products::kTaskTokens);
  const size_t kv_heads = job.heads.keys;
  share_out(context.executor, runs.size() * kv_heads, 1, [&](Range one) {
    const size_t task = one.begin;
    const Range queries = runs[task / kv_heads];
    std::vector<const float*> path = path_to(job, queries.end - 1, task % kv_heads);
    AttentionTask<Products>(job, queries, task % kv_heads, path).run();
  });
}

}  // namespace amx::AMX_BACKEND
