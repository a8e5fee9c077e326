// Attention with an online softmax, around an engine's two GEMMs (attention_engine.h). The lanes
// of a block of queries are consecutive tokens times the query heads of one KV head.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/backend.h"
#include "kernels/common/attention_engine.h"
#include "kernels/common/math.h"
#include "kernels/common/relative_scores.h"

namespace amx::AMX_BACKEND {

// Some lanes of one KV head, in the order of their tokens. Several blocks of lanes share the keys,
// which are staged once for all. A single block stages them as it goes, so they stay in the cache.
template <AttentionEngine Engine>
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): each member is made from those above it
class AttentionTask {
  static constexpr size_t kQueries = Engine::kQueries;

 public:
  AttentionTask(const AttentionJob& job, const KeyPath& path, size_t kv_head,
                std::span<const Lane> lanes, auto&... engine_arguments)
      : job_(job),
        path_(path),
        lanes_(lanes),
        kv_head_(kv_head),
        reach_{round_down(path.visible_to(lanes.front().query).begin, Engine::kKeyUnit),
               path.visible_to(lanes.back().query).end},
        channels_(round_up(job.heads.size, std::max(kLanes, Engine::kChannelUnit))),
        most_staged_(
            round_up(lanes.size() <= kQueries ? std::min(kKeyBlock, reach_.size()) : reach_.size(),
                     Engine::kKeyUnit)),
        engine_(scratch_, job.heads.size, most_staged_, engine_arguments...),
        q_(scratch_.take<float>(channels_ * kQueries)),
        scores_(scratch_.take<float>(kKeyBlock * kQueries)),
        out_(scratch_.take<float>(channels_ * kQueries)) {
    const size_t gathered = round_up(job.heads.size, kLanes);
    std::fill(q_ + gathered * kQueries, q_ + channels_ * kQueries, 0.0F);
    if (!job.relative.buckets.empty()) {
      const Range queries{lanes.front().query, lanes.back().query + size_t{1}};
      relative_.emplace(scratch_, job, path, queries, kv_head);
    }
  }

  void run() {
    for (size_t first = 0; first < lanes_.size(); first += kQueries)
      attend(block(first), block(first + kQueries));
  }

 private:
  static std::span<const Lane> at_most(size_t count, std::span<const Lane> lanes) {
    return lanes.first(std::min(count, lanes.size()));
  }

  std::span<const Lane> block(size_t first) const {
    return at_most(kQueries, lanes_.subspan(std::min(first, lanes_.size())));
  }

  void attend(std::span<const Lane> lanes, std::span<const Lane> next) {
    const size_t vectors = ceil_div(lanes.size(), kLanes);
    assign_lanes(lanes, vectors);
    gather_queries(vectors);
    if (!engine_.set_queries(q_, lanes)) return;
    LanePrefetcher prefetcher(job_, lanes, next);

    const Range seen{round_down(first_visible_[0], Engine::kKeyUnit),
                     round_up(end_visible_[lanes.size() - 1], Engine::kKeyUnit)};
    for (size_t first = seen.begin; first < seen.end;) {
      const Range keys = seen.piece(first, kKeyBlock - first % kKeyBlock);
      const Range staged = stage(keys);
      engine_.multiply_keys(staged, vectors, scores_, prefetcher);
      for (size_t lane = 0; lane < lanes.size(); lane += kLanes) {
        if (relative_) {
          relative_->add(keys, at_most(kLanes, lanes.subspan(lane)), q_ + lane, scores_ + lane,
                         kQueries);
        }
        hide_keys(keys, lane);
        online_softmax(staged, lane);
      }
      engine_.multiply_values(staged, vectors, scores_, out_, first > seen.begin ? decay_ : nullptr,
                              prefetcher);
      first = keys.end;
    }
    scatter_results(vectors);
  }

  // Returns where the engine holds these keys.
  Range stage(Range keys) {
    if (keys.end > staged_.end) {
      staged_ = lanes_.size() <= kQueries ? keys : Range{reach_.begin, reach_.begin + most_staged_};
      engine_.stage(HeadKeys::of(job_, path_, {staged_.begin, reach_.end}, kv_head_),
                    staged_.size());
    }
    return {keys.begin - staged_.begin, keys.end - staged_.begin};
  }

  // Spare lanes repeat the last one.
  void assign_lanes(std::span<const Lane> lanes, size_t vectors) {
    for (size_t i = 0; i < vectors * kLanes; ++i) {
      const Lane lane = lanes[std::min(i, lanes.size() - 1)];
      const Range visible = path_.visible_to(lane.query);
      offsets_[i] = lane.offset(job_);
      first_visible_[i] = static_cast<int32_t>(visible.begin);
      end_visible_[i] = static_cast<int32_t>(visible.end);
      peak_[i] = kNoPeak;
      total_[i] = 0;
    }
  }

  AMX_KERNEL void gather_queries(size_t vectors) {
    const Floats scale = splat(job_.scale * std::numbers::log2e_v<float>);
    const float* q = job_.q.data;
    for (size_t lane = 0; lane < vectors * kLanes; lane += kLanes) {
      for_each_slot(job_.heads.size, [&](auto at) {
        Floats square[kLanes];
        unrolled<kLanes>([&](auto i) { square[i] = at.load(q + offsets_[lane + i]) * scale; });
        transpose(square);
        float* to = q_ + at.index * kQueries + lane;
        unrolled<kLanes>([&](auto i) { store(square[i], to + i * kQueries); });
      });
    }
  }

  AMX_KERNEL void scatter_results(size_t vectors) const {
    float* out = job_.out.data;
    for (size_t lane = 0; lane < vectors * kLanes; lane += kLanes) {
      const Floats share = splat(1) / load(total_ + lane);
      for_each_slot(job_.heads.size, [&](auto at) {
        Floats square[kLanes];
        const float* from = out_ + at.index * kQueries + lane;
        unrolled<kLanes>([&](auto i) { square[i] = load(from + i * kQueries) * share; });
        transpose(square);
        // Backward, so that the last query's result replaces that of the spare lanes.
        unrolled<kLanes>([&](auto i) {
          constexpr size_t kLane = kLanes - 1 - i;
          at.store(square[kLane], out + offsets_[lane + kLane]);
        });
      });
    }
  }

  // A hidden key adds an exact zero. Only keys at the two ends are hidden from any lane.
  AMX_KERNEL void hide_keys(Range keys, size_t lane) {
    const Ints first = hn::LoadU(kI32, first_visible_ + lane);
    const Ints end = hn::LoadU(kI32, end_visible_ + lane);
    const auto hide = [&](size_t key) {
      float* score = scores_ + (key - keys.begin) * kQueries + lane;
      const Ints index = hn::Set(kI32, static_cast<int32_t>(key));
      const auto visible = hn::RebindMask(kF32, hn::AndNot(index < first, index < end));
      store(hn::IfThenElse(visible, load(score), splat(kHidden)), score);
    };
    const size_t seen_by_all = std::min<size_t>(keys.end, first_visible_[lane + kLanes - 1]);
    for (size_t key = keys.begin; key < seen_by_all; ++key) hide(key);
    for (size_t key = std::max<size_t>(keys.begin, end_visible_[lane]); key < keys.end; ++key)
      hide(key);
  }

  // One vector of queries takes in a block of scores.
  AMX_KERNEL void online_softmax(Range keys, size_t lane) {
    const float* scores = scores_ + lane;
    const Floats old_peak = load(peak_ + lane);
    Floats peaks[2] = {old_peak, old_peak};  // Two, since one would wait on its own latency.
    for (size_t key = 0; key < keys.size(); key += 4) {
      unrolled<2>([&](auto i) {
        const float* pair = scores + (key + 2 * i) * kQueries;
        peaks[i] = hn::Max(peaks[i], hn::Max(load(pair), load(pair + kQueries)));
      });
    }
    const Floats peak = hn::Max(peaks[0], peaks[1]);
    const Floats total = engine_.exponentiate(keys, lane, peak, scores_);

    const Floats decay = exp2_decay(old_peak - peak);
    store(peak, peak_ + lane);
    store(hn::MulAdd(load(total_ + lane), decay, total), total_ + lane);
    store(decay, decay_ + lane);
  }

  const AttentionJob& job_;
  const KeyPath& path_;
  const std::span<const Lane> lanes_;
  const size_t kv_head_;
  const Range reach_;  // the part of the path that any lane sees
  const size_t channels_;
  const size_t most_staged_;
  Range staged_;

  Scratch scratch_;
  Engine engine_;
  std::optional<RelativeScores> relative_;
  float* q_;
  float* scores_;
  float* out_;

  // For each lane: where it lies in job.q and job.out, the keys that it sees, and its softmax.
  size_t offsets_[kQueries] = {};
  int32_t first_visible_[kQueries] = {};
  int32_t end_visible_[kQueries] = {};
  float peak_[kQueries] = {};
  float total_[kQueries] = {};
  float decay_[kQueries] = {};
};

// Gives every lane to one engine. int16_attention.h has a scheme with two.
template <AttentionEngine Engine>
struct AttentionIn {
  static constexpr size_t kTaskLanes = Engine::kTaskLanes;

  static size_t encoded_page_bytes(size_t /*head_size*/) { return 0; }

  static void run(const AttentionJob& job, const KeyPath& path, size_t kv_head,
                  std::span<const Lane> lanes) {
    AttentionTask<Engine>(job, path, kv_head, lanes).run();
  }
};

template <class Scheme>
void attention(const AttentionJob& job, const Context& context) {
  const size_t kv_heads = job.heads.keys;
  const size_t group = job.heads.queries / kv_heads;
  const std::vector<Range> runs = query_runs(job, ceil_div(Scheme::kTaskLanes, group));
  // A gate stops a thread only between runs of tasks, and in a long row one task is long enough.
  constexpr int32_t kLongRow = 2048;
  const bool has_long_row =
      std::any_of(job.columns, job.columns + job.kv.rows, [](int32_t at) { return at > kLongRow; });
  TaskQueue queue(runs.size(), kv_heads, has_long_row && job.q.rows > kv_heads ? 1 : kv_heads);
  queue.serve(context.executor, [&](Range first) {
    std::optional<KeyPath> path;
    const Range* run = nullptr;
    for (std::optional<Range> tasks = first; tasks; tasks = queue.take()) {
      const Range& queries = runs[tasks->begin / kv_heads];
      if (std::exchange(run, &queries) != &queries) path.emplace(job, queries);
      Scratch scratch;
      const std::span lanes(scratch.take<Lane>(queries.size() * group), queries.size() * group);
      for (size_t task = tasks->begin; task < tasks->end; ++task) {
        const size_t kv_head = task % kv_heads;
        auto lane = lanes.begin();
        for (size_t query = queries.begin; query < queries.end; ++query) {
          for (size_t head = kv_head * group; head < (kv_head + 1) * group; ++head)
            *lane++ = {static_cast<uint32_t>(query), static_cast<uint32_t>(head)};
        }
        Scheme::run(job, *path, kv_head, lanes);
      }
    }
  });
}

}  // namespace amx::AMX_BACKEND
