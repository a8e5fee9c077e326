// Keys and values in pages, each of which holds consecutive tokens of one row.
//
// A row's first tokens lie in exact pages, as rows of fp32: the rounding of the others depends on
// them (channel_balance.h). The others lie in 16 bits, twice as many to a page, and in the layout
// that attention multiplies.
#pragma once

#include <cstdint>

#include "kernels/matrix.h"
#include "kernels/packed_weights.h"

namespace amx {

inline constexpr size_t kPageTokens = 32;
inline constexpr size_t kExactTokens = kPageTokens;
inline constexpr size_t kExactPageTokens = kPageTokens / 2;

// These take the index of a token in its row.
constexpr size_t page_size_at(size_t index) {
  return index < kExactTokens ? kExactPageTokens : kPageTokens;
}
constexpr size_t slot_of(size_t index) { return index % page_size_at(index); }
constexpr size_t page_of(size_t index) {
  return index < kExactTokens ? index / kExactPageTokens : index / kPageTokens + 1;
}
constexpr size_t pages_for(size_t tokens) { return tokens == 0 ? 0 : page_of(tokens - 1) + 1; }
constexpr size_t tokens_in(size_t pages) {
  return pages < 2 ? pages * kExactPageTokens : (pages - 1) * kPageTokens;
}

// One KV head of a 16-bit page, in bytes. Its keys and its values each have a step for every 32
// channels, laid out like a step of bf16 weights. A key is a column, and its channels are the
// inputs; a channel of the values is a column, and the tokens are the inputs.
struct PageLayout {
  static constexpr size_t kStepChannels = 32;
  // A float for each token, where the 16 bits are an integer.
  static constexpr size_t kKeyScales = 0;
  static constexpr size_t kValueScales = kPageTokens * sizeof(float);
  static constexpr size_t kKeys = 2 * kValueScales;

  size_t head_size = 0;

  constexpr size_t steps() const { return ceil_div(head_size, kStepChannels); }
  constexpr size_t channels() const { return steps() * kStepChannels; }
  constexpr size_t values() const { return kKeys + steps() * kStepBytes; }
  constexpr size_t bytes() const { return values() + steps() * kStepBytes; }

  // Where a key or a value lies if the page is an exact one.
  constexpr size_t exact_row(size_t slot, bool is_value) const {
    return ((is_value ? kExactPageTokens : 0) + slot) * head_size * sizeof(float);
  }
};

// One layer's part of every page.
struct KvPages {
  std::byte* data = nullptr;
  size_t count = 0;
  size_t stride = 0;  // from page to page
  PageLayout layout = {};

  std::byte* head(size_t page, size_t kv_head) const {
    return data + page * stride + kv_head * layout.bytes();
  }
};

}  // namespace amx
