// The tokens of one run, as the mixers see them. They form a tree (cache/token_plan.h makes it): a
// token's parent is the one before it in its row.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/matrix.h"

namespace amx {

inline constexpr int32_t kNoState = -1;

// The first tokens of a row, at the columns 0, 1, 2... The block table lists their pages in order.
struct CachedStart {
  int32_t tokens;
  int32_t first_entry;       // in the block table
  int32_t state = kNoState;  // for recurrent mixers: that of the chunk with its last token
};

// A token's parent is another token of the run, or kNoParent, or else the end of a cached start.
inline constexpr int32_t kNoParent = -1;
constexpr int32_t parent_for_start(size_t start) { return -2 - static_cast<int32_t>(start); }
constexpr size_t start_of_parent(int32_t parent) { return static_cast<size_t>(-2 - parent); }

// The token's column tells its slot.
struct TokenStore {
  int32_t token;
  int32_t page;
};

// A row that parts from another in the middle of a page gets its own copy of the slots before that.
struct PageCopy {
  int32_t from;
  int32_t to;
  int32_t end;  // the column at which they part
};

// The state (states.h) is to hold the token's chunk, up to the token.
struct StateStore {
  int32_t token;
  int32_t state;
  int32_t first_slot;  // It has those before already. If that is none, it has nothing at all.
};

struct Plan {
  std::span<const int32_t> parents = {};
  std::span<const int32_t> columns = {};  // each token's place in its row, from 0
  bool causal = true;  // If not, each row's tokens are consecutive, and none are cached.

  // So many tokens at the end are padding: queries that no token sees. The parent of each is the
  // attended token before it; if there is none and the mask is not causal, it is the row's first.
  size_t padding = 0;
  Matrix<const int32_t> places = {};  // The token of each cell, in the rows that have such padding.

  // Whether a cache could hold the keys and values. They are then rounded as it would round them,
  // so that no result depends on what it holds.
  bool cacheable = false;
  std::span<const CachedStart> starts = {};
  std::span<const int32_t> block_table = {};
  std::span<const TokenStore> stores = {};
  std::span<const PageCopy> copies = {};  // after the stores, and in order
  std::span<const StateStore> state_stores = {};

  size_t tokens() const { return parents.size(); }
  bool is_padding(size_t token) const { return token >= tokens() - padding; }

  // Where each token of padding is first found in the flattened `places`.
  std::vector<size_t> places_of_padding() const {
    std::vector<size_t> found;
    for (size_t place = 0; place < places.rows * places.columns; ++place) {
      if (static_cast<size_t>(places.data[place]) == tokens() - padding + found.size())
        found.push_back(place);
    }
    return found;
  }
};

}  // namespace amx
