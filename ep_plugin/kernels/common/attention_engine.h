// What an instruction set supplies to attention (attention.h): the GEMMs Q K^T and P V.
//
// Everything is transposed, with one query in each vector lane: the softmax then needs no sums
// across lanes, and no query can affect the bits of another.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <limits>
#include <span>

#include "kernels/common/simd.h"
#include "kernels/key_path.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

// The softmax takes keys in blocks of this size. That is part of the result's definition: blocks
// count from a row's first token, and are never tuned.
inline constexpr size_t kKeyBlock = 128;

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();  // a score
// Finite, since a window can hide a whole block from a query, and kHidden - kHidden is NaN.
inline constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// A row of job.q, and one of its heads.
struct Lane {
  uint32_t query;
  uint32_t head;

  size_t offset(const AttentionJob& job) const {
    return query * job.q.stride + head * job.heads.size;
  }
};

// Between an engine's multiplies, draws in the rows that a block of lanes will write and those that
// the next block will read. They lie pages apart, where the hardware does not look.
class LanePrefetcher {
 public:
  LanePrefetcher(const AttentionJob& job, std::span<const Lane> current, std::span<const Lane> next)
      : job_(job), current_(current), next_(next) {}

  HWY_INLINE void operator()() {
    const size_t end = std::min(current_.size(), done_ + kLanesAtOnce);
    for (; done_ < end; ++done_) {
      prefetch(job_.out.data + current_[done_].offset(job_), job_.heads.size);
      if (done_ < next_.size()) prefetch(job_.q.data + next_[done_].offset(job_), job_.heads.size);
    }
  }

 private:
  static constexpr size_t kLanesAtOnce = kLanes == 16 ? 2 : 1;

  const AttentionJob& job_;
  std::span<const Lane> current_;
  std::span<const Lane> next_;
  size_t done_ = 0;
};

// One head's keys, or its values, along part of a path, numbered from 0.
struct HeadRows {
  const KeyPath* path = nullptr;
  Range part;
  size_t head = 0;

  // Past the end the last token repeats: padding meets zeros, so it only has to be finite.
  const float* operator[](size_t index) const {
    return path->head(std::min(part.begin + index, part.end - 1), head);
  }

  template <size_t kCount>
  std::array<const float*, kCount> some(size_t first) const {
    std::array<const float*, kCount> rows{};
    unrolled<kCount>([&](auto i) { rows[i] = (*this)[first + i]; });
    return rows;
  }
};

struct HeadKeys {
  HeadRows keys;
  HeadRows values;

  static HeadKeys of(const AttentionJob& job, const KeyPath& path, Range part, size_t kv_head) {
    return {{&path, part, kv_head}, {&path, part, job.heads.keys + kv_head}};
  }
};

// An engine is made from a Scratch, the size of a head, and the most keys that it will stage at
// once. Its arrays have kQueries lanes in each row, of which the first `vectors` vectors are in
// use.
template <class Engine>
concept AttentionEngine =
    requires(Engine engine, Range keys, size_t vectors, float* q, float* scores, float* out,
             size_t lane, size_t count, const float* decay, LanePrefetcher& prefetcher) {
      { Engine::kQueries } -> std::convertible_to<size_t>;
      // What it needs the keys and the channels rounded up to.
      { Engine::kKeyUnit } -> std::convertible_to<size_t>;
      { Engine::kChannelUnit } -> std::convertible_to<size_t>;
      // Enough lanes to repay staging their keys and values.
      { Engine::kTaskLanes } -> std::convertible_to<size_t>;

      // Takes [channel][lane]. Returns false if it leaves all these lanes to another engine.
      { engine.set_queries(q, std::span<const Lane>()) } -> std::same_as<bool>;
      // Takes the first `count` keys and values, and may prefetch those after them. It is called
      // after set_queries, and only for a block of lanes that needs other keys than the last did.
      engine.stage(HeadKeys(), count);
      engine.multiply_keys(keys, vectors, scores, prefetcher);  // writes [key][lane]
      // Turns one vector of each key's scores into exp2(score - peak), which
      // it may keep in `scores`, and returns their sum.
      { engine.exponentiate(keys, lane, Floats(), scores) } -> std::same_as<Floats>;
      // Multiplies those by the values, into [channel][lane]. Unless `decay` is null, it adds what
      // was there, times each lane's decay.
      engine.multiply_values(keys, vectors, scores, out, decay, prefetcher);
    };

}  // namespace amx::AMX_BACKEND
