// Keys and values that outlast a run, in pages. A page holds consecutive tokens of one row as
// [key heads, then value heads][token][channel], so that attention reads each head in long runs.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/executor.h"
#include "kernels/matrix.h"

namespace amx {

inline constexpr size_t kPageTokens = 16;

// One KV head of a full page, in the form that a back end multiplies. Whichever run first needs it
// writes it, and meanwhile any other makes a copy of its own.
class EncodedPage {
 public:
  // A line for the state, and then the words.
  static constexpr size_t floats_for(size_t bytes) {
    return bytes > 0 ? (kCacheLine + bytes) / sizeof(float) : 0;
  }

  explicit EncodedPage(float* memory) : memory_(reinterpret_cast<std::byte*>(memory)) {}

  int32_t* words() const { return reinterpret_cast<int32_t*>(memory_ + kCacheLine); }

  void prefetch_state() const { __builtin_prefetch(memory_); }
  bool is_ready() const { return state().load(std::memory_order_acquire) == kReady; }
  // If this returns true, the caller must write the words and publish them.
  bool claim() const {
    std::byte expected = kEmpty;
    return state().compare_exchange_strong(expected, kClaimed);
  }
  void publish() const { state().store(kReady, std::memory_order_release); }
  void clear() const { state().store(kEmpty, std::memory_order_relaxed); }

 private:
  static constexpr std::byte kEmpty{0};
  static constexpr std::byte kClaimed{1};
  static constexpr std::byte kReady{2};

  std::atomic_ref<std::byte> state() const { return std::atomic_ref(*memory_); }

  std::byte* memory_;
};

// One layer's part of every page.
struct KvPages {
  float* data = nullptr;
  size_t count = 0;
  size_t stride = 0;  // from page to page
  size_t head_size = 0;
  // If this is not 0, the values are followed by an EncodedPage of so many floats for each KV head.
  size_t encoded_floats = 0;
  size_t kv_heads = 0;

  float* head(size_t page, size_t slot, size_t head) const {
    return data + page * stride + (head * kPageTokens + slot) * head_size;
  }
  EncodedPage encoded(size_t page, size_t kv_head) const {
    return EncodedPage(head(page, 0, 2 * kv_heads) + kv_head * encoded_floats);
  }
};

// The first tokens of a row, at the columns 0, 1, 2... The block table lists their pages in order.
struct CachedStart {
  int32_t tokens;
  int32_t first_entry;  // in the block table
};

// A token's parent is another token of the run, or kNoParent, or else the end of a cached start.
inline constexpr int32_t kNoParent = -1;
constexpr int32_t parent_for_start(size_t start) { return -2 - static_cast<int32_t>(start); }
constexpr size_t start_of_parent(int32_t parent) { return static_cast<size_t>(-2 - parent); }

struct TokenStore {
  int32_t token;  // of the run
  int32_t page;
  int32_t slot;
};

// A row that parts from another in the middle of a page gets its own copy of the slots before that.
struct PageCopy {
  int32_t from;
  int32_t to;
  int32_t slots;
};

// What every layer of one run does with its pages.
struct PagePlan {
  std::vector<CachedStart> starts;
  std::vector<int32_t> block_table;
  std::vector<TokenStore> stores;
  std::vector<PageCopy> copies;
};

// First the stores and then the copies, in order, since a copy may read what was just written.
void write_pages(const KvPages& pages, Matrix<const float> kv, std::span<const TokenStore> stores,
                 std::span<const PageCopy> copies, const Executor& executor);

}  // namespace amx
