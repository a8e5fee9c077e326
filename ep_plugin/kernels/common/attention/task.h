// An online softmax around an engine's two GEMMs, for some queries of one KV head.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/common/attention/disentangled_scores.h"
#include "kernels/common/attention/engine.h"
#include "kernels/common/attention/relative_bias.h"
#include "kernels/common/math.h"

namespace amx::AMX_BACKEND {

// The queries come in the order of their tokens.
template <AttentionEngine Engine>
class AttentionTask {
  static constexpr size_t kMr = Engine::kMr;
  static_assert(kMr % 2 == 0);

  static constexpr float kHidden = -std::numeric_limits<float>::infinity();
  // Finite, since a window can hide a whole block from a query, and kHidden - kHidden is NaN.
  static constexpr float kNoPeak = std::numeric_limits<float>::lowest();
  // A score may pass its query's peak by this much before all that is summed so far is rescaled.
  static constexpr float kSlack = 8;

 public:
  AttentionTask(const HeadPath& head, std::span<const Query> queries, auto&&... engine_arguments)
      : head_(head),
        job_(head.job),
        queries_(queries),
        reach_{round_down(head.path.visible_to(queries.front().token).begin, kPageTokens),
               head.path.visible_to(queries.back().token).end},
        batch_size_(batch_size(ceil_div(reach_.size(), kPageTokens) * head.layout().bytes())),
        most_(round_up(std::min(queries.size(), batch_size_), kMr)),
        channels_(head.layout().channels()),
        engine_(scratch_, head, most_, engine_arguments...),
        pages_(scratch_.take<const std::byte*>(ceil_div(reach_.size(), kPageTokens))),
        scores_(scratch_.take<float>(kMr * kKeyBlock)),
        totals_(scratch_.take<float>(most_ * kLanes)),
        results_(scratch_.take<float>(most_ * channels_)) {
    size_t to_stage = 0;
    for (size_t first = reach_.begin; first < reach_.end; first += kPageTokens) {
      page_at(first) = engine_.reads_cache() ? head.whole_page(first) : nullptr;
      to_stage += page_at(first) == nullptr ? 1 : 0;
    }
    // A single batch meets each page once, so its pages take turns in a room that stays in cache.
    const size_t rooms = queries.size() <= batch_size_ ? std::min(to_stage, kBlockPages) : to_stage;
    rooms_ = {scratch_.take<std::byte>(rooms * engine_.page_bytes()), rooms, engine_.page_bytes()};
    const RelativePositions& relative = job_.spec.relative;
    if (relative.bias.data != nullptr) bias_.emplace(scratch_, head, queries, reach_);
    if (relative.is_disentangled()) disentangled_.emplace(scratch_, head, queries, reach_, most_);
  }

  // Returns the queries that the engine has declined.
  std::vector<Query> run() {
    std::vector<Query> declined;
    for (size_t first = 0; first < queries_.size(); first += batch_size_) {
      const size_t count =
          take_queries(Range{0, queries_.size()}.piece(first, batch_size_), declined);
      if (count == 0) continue;
      const Range batch{0, round_up(count, 2)};
      for (size_t block = round_down(visible_[0].begin, kKeyBlock); block < visible_[count - 1].end;
           block += kKeyBlock) {
        if (disentangled_) {
          disentangled_->compute(
              batch.end, {std::max(block, reach_.begin), std::min(block + kKeyBlock, reach_.end)});
        }
        for (size_t strip = 0; strip < batch.end; strip += kMr)
          meet(batch.piece(strip, kMr), block);
      }
      write_results(count);
    }
    return declined;
  }

 private:
  // So many queries meet each block of keys in turn, while that is in the cache.
  size_t batch_size([[maybe_unused]] size_t page_bytes) const {
    constexpr size_t kWholeStrips = 96;
    static_assert(kWholeStrips % kMr == 0);
    if constexpr (requires { Engine::kStreamedPageBytes; }) {
      // Disentangled scores waste the more products, the fewer queries they get at once.
      if (page_bytes <= Engine::kStreamedPageBytes && !job_.spec.relative.is_disentangled())
        return kMr;
    }
    return kWholeStrips;
  }

  const std::byte*& page_at(size_t first) const {
    return pages_[(first - reach_.begin) / kPageTokens];
  }

  // The engines take queries in pairs, so an odd last one is there twice.
  AMX_KERNEL size_t take_queries(Range offered, std::vector<Query>& declined) {
    constexpr size_t kAhead = 8;
    const HeadArray q = job_.q;  // Copies, which no store can alias.
    const std::span<const Query> queries = queries_;
    size_t count = 0;
    for (size_t i = offered.begin; i < offered.end; ++i) {
      if (q.is_scattered() && i + kAhead < queries.size())
        prefetch(q.at(queries[i + kAhead].row, queries[i + kAhead].head), q.head_stride);
      if (take_query(count, queries[i], q)) {
        ++count;
      } else {
        declined.push_back(queries[i]);
      }
    }
    if (count % 2 != 0) take_query(count, batch_[count - 1], q);
    for (size_t i = 0; i < count + count % 2; ++i)
      visible_[i] = head_.path.visible_to(batch_[i].token);
    std::fill_n(peaks_, most_, kNoPeak);
    std::fill_n(totals_, (count + count % 2) * kLanes, 0.0F);
    return count;
  }

  bool take_query(size_t index, Query query, const HeadArray& q) {
    const HeadRow row = q.row(query.row, query.head);
    if (disentangled_) disentangled_->set_query(index, query, row);
    batch_[index] = query;
    return engine_.set_query(index, row);
  }

  void meet(Range strip, size_t block) {
    const size_t first_seen = visible_[strip.begin].begin;
    const size_t first = std::max(block, round_down(first_seen, kPageTokens));
    const size_t end = std::min(block + kKeyBlock, visible_[strip.end - 1].end);
    if (first >= end) return;
    Meeting meeting{strip, {}, end - first, round_up(end - first, Engine::kKeyUnit), scores_};
    for (size_t i = 0; i < meeting.page_count(); ++i)
      meeting.pages[i] = staged(first + i * kPageTokens);
    if (strip.begin == 0)
      meeting.prefetcher = prefetcher_for(block + kKeyBlock, meeting.page_count());

    engine_.multiply_keys(meeting);
    if (bias_) bias_->add({batch_ + strip.begin, strip.size()}, {first, end}, scores_);
    if (disentangled_) disentangled_->add(strip, {first, end}, scores_);
    raise_peaks(strip, {first, first + meeting.keys});
    engine_.exponentiate(meeting, peaks_ + strip.begin, totals_ + strip.begin * kLanes);
    engine_.multiply_values(meeting, results_ + strip.begin * channels_, first_seen < block);
  }

  const std::byte* staged(size_t first) {
    const std::byte*& page = page_at(first);
    if (page == nullptr) {
      std::byte* room = rooms_[next_room_];
      next_room_ = next_room_ + 1 < rooms_.rows ? next_room_ + 1 : 0;
      engine_.stage(first, reach_.end, room);
      page = room;
    }
    return page;
  }

  PagePrefetcher prefetcher_for(size_t block, size_t pages_now) const {
    std::array<const std::byte*, kBlockPages> pages{head_.whole_page(block)};
    if (pages[0] == nullptr) return {};
    for (size_t i = 1; i < kBlockPages; ++i) {
      const std::byte* page = head_.whole_page(block + i * kPageTokens);
      pages[i] = page != nullptr ? page : pages[0];
    }
    const PageLayout layout = head_.layout();
    return {pages, layout.bytes(), pages_now * 2 * layout.steps() * Engine::kPrefetchesPerStep};
  }

  // It also hides keys, which then add an exact zero.
  AMX_KERNEL void raise_peaks(Range strip, Range keys) {
    for (size_t query = strip.begin; query < strip.end; ++query) {
      float* scores = scores_ + (query - strip.begin) * kKeyBlock;
      const Range visible = visible_[query];
      Floats peak = splat(kHidden);
      if (visible.begin <= keys.begin && keys.end <= visible.end) {
        for (size_t key = 0; key < keys.size(); key += 2 * kLanes)
          peak = hn::Max(peak, hn::Max(load(scores + key), load(scores + key + kLanes)));
      } else {
        auto index = hn::Iota(kU32, 0) + hn::Set(kU32, keys.begin - visible.begin);
        const auto count = hn::Set(kU32, visible.size());
        for (size_t key = 0; key < keys.size(); key += kLanes, index += hn::Set(kU32, kLanes)) {
          const Floats score = hn::IfThenElse(hn::RebindMask(kF32, index < count),
                                              load(scores + key), splat(kHidden));
          store(score, scores + key);
          peak = hn::Max(peak, score);
        }
      }
      if (!hn::AllTrue(kF32, peak <= splat(peaks_[query] + kSlack)))
        rescale(query, hn::ReduceMax(kF32, peak));
    }
  }

  void rescale(size_t query, float peak) {
    const float old_peak = std::exchange(peaks_[query], peak);
    if (old_peak == kNoPeak) return;
    const Floats decay = exp2_decay(splat(old_peak - peak));
    float* total = totals_ + query * kLanes;
    store(load(total) * decay, total);
    float* results = results_ + query * channels_;
    for_each_slot(head_.size(), [&](auto at) { at.store(at.load(results) * decay, results); });
  }

  AMX_KERNEL void write_results(size_t count) const {
    constexpr size_t kAhead = 8;
    const AttentionOutput out = job_.out;  // Copies, which no store can alias.
    const std::span<const Query> batch(batch_, count);
    const Matrix<const float> results{results_, count, channels_};
    const float* sizes = engine_.value_sizes();
    float* shares = peaks_;
    for (size_t i = 0; i < count; ++i)
      shares[i] = 1 / hn::ReduceSum(kF32, load(totals_ + i * kLanes));
    with_usual<PageLayout::kStepChannels>(head_.size(), [&](auto size) {
      for (size_t i = 0; i < count; ++i) {
        if (i + kAhead < count) out.prefetch(batch[i + kAhead], size);
        out.store(batch[i], size, [=, share = splat(shares[i])](auto at) {
          const Floats mean = at.load(results[i]) * share;
          return sizes != nullptr ? mean * at.load(sizes) : mean;
        });
      }
    });
  }

  const HeadPath& head_;
  const Attending& job_;
  const std::span<const Query> queries_;
  const Range reach_;  // the part of the path that any query sees
  const size_t batch_size_;
  const size_t most_;
  const size_t channels_;

  Scratch scratch_;
  Engine engine_;
  std::optional<RelativeBias> bias_;
  std::optional<DisentangledScores> disentangled_;
  const std::byte** pages_;  // null until it is staged
  Matrix<std::byte> rooms_;
  size_t next_room_ = 0;
  float* scores_;

  // For each query of the batch.
  float* totals_;
  float* results_;
  Query* batch_ = scratch_.take<Query>(most_);
  Range* visible_ = scratch_.take<Range>(most_);
  float* peaks_ = scratch_.take<float>(most_);
};

}  // namespace amx::AMX_BACKEND
