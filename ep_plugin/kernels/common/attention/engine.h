// What an instruction set supplies to attention (task.h): the GEMMs Q K^T and P V.
//
// A strip of queries meets a block of pages. Keys lie in the lanes of the first GEMM and channels
// in those of the second, so one query fills the vectors as well as many do, and none can affect
// the bits of another.
#pragma once

#include <array>
#include <concepts>
#include <limits>

#include "kernels/common/attention/job.h"

namespace amx::AMX_BACKEND {

// The softmax takes keys in blocks of this size. That is part of the result's definition: blocks
// count from a row's first token, and are never tuned.
inline constexpr size_t kKeyBlock = 128;
inline constexpr size_t kBlockPages = kKeyBlock / kPageTokens;

// Draws the next block's pages from the cache's memory while these are multiplied. They come side
// by side, as memory serves several streams faster than one.
class PagePrefetcher {
 public:
  PagePrefetcher() = default;
  PagePrefetcher(const std::array<const std::byte*, kBlockPages>& pages, size_t bytes, size_t calls)
      : pages_(pages), end_(bytes), bytes_at_once_(round_up(ceil_div(bytes, calls), kCacheLine)) {}

  HWY_INLINE void operator()() {
    if (done_ >= end_) return;
    for (const size_t end = std::min(end_, done_ + bytes_at_once_); done_ < end;
         done_ += kCacheLine) {
      for (const std::byte* page : pages_) prefetch(page + done_);
    }
  }

 private:
  std::array<const std::byte*, kBlockPages> pages_ = {};
  size_t done_ = 0;
  size_t end_ = 0;
  size_t bytes_at_once_ = 0;
};

// One strip of queries, and the part of a block of keys that it sees.
struct Meeting {
  Range queries;  // an even number
  std::array<const std::byte*, kBlockPages> pages;
  size_t seen;    // keys, from the first page's start
  size_t keys;    // the same, in whole units of the engine
  float* scores;  // [query][kKeyBlock]
  PagePrefetcher prefetcher = {};

  size_t page_count() const { return ceil_div(keys, kPageTokens); }
  const float* scales(size_t which, size_t key) const {
    return reinterpret_cast<const float*>(pages[key / kPageTokens] + which) + key % kPageTokens;
  }
};

// An engine is made from a Scratch, a HeadPath, and the most queries that it will hold at once.
template <class Engine>
concept AttentionEngine =
    requires(Engine engine, Meeting& meeting, size_t index, HeadRow query, std::byte* page,
             const float* peaks, float* sums, bool accumulate) {
      { Engine::kMr } -> std::convertible_to<size_t>;
      { Engine::kKeyUnit } -> std::convertible_to<size_t>;
      // How often it calls the prefetcher, for each step of a page's keys or values.
      { Engine::kPrefetchesPerStep } -> std::convertible_to<size_t>;

      // Returns false if it leaves the query to another engine.
      { engine.set_query(index, query) } -> std::same_as<bool>;

      // Whether it multiplies the cache's 16-bit pages as they lie. All others it stages.
      { engine.reads_cache() } -> std::same_as<bool>;
      { engine.page_bytes() } -> std::same_as<size_t>;
      engine.stage(/*first=*/index, /*end=*/index, page);

      engine.multiply_keys(meeting);
      // Turns each score into exp2(score - its query's peak), and adds those to a vector for each
      // query.
      engine.exponentiate(meeting, peaks, sums);
      // Multiplies them by the values, into [query][whole steps of channels].
      engine.multiply_values(meeting, sums, accumulate);
      // What each channel of the results has yet to be multiplied by, or null.
      { engine.value_sizes() } -> std::same_as<const float*>;
    };

}  // namespace amx::AMX_BACKEND
