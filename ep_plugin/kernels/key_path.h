// Which keys a query sees. They all lie on one path of the token tree (plan.h).
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/backend.h"

namespace amx {

// The tokens whose results are wanted: `count` that are picked, or else all.
struct QueryTokens {
  const int64_t* picked = nullptr;
  size_t count = 0;

  size_t operator[](size_t query) const { return picked != nullptr ? picked[query] : query; }
};

// Only padding can see none: in an empty row, before a causal row's start, or beyond a window.
bool sees_a_key(const Plan& plan, const AttentionSpec& spec, size_t token);

// Cuts the queries that see a key into runs of at most `most`. Each token of a run is the child of
// the one before or, in a run of padding, lies further along the same gap.
std::vector<Range> query_runs(const Plan& plan, const AttentionSpec& spec, QueryTokens queries,
                              size_t most);

// Cuts the plan's stores into runs of at most `most` tokens, each the child of the one before.
std::vector<Range> store_runs(const Plan& plan, size_t most);

// The tokens of one row of the batch: up to the last of a run or, if attention is bidirectional,
// to the row's end. They are numbered from 0, and the first `cached()` lie in pages.
class KeyPath {
 public:
  KeyPath(const Plan& plan, size_t window, Range run);

  size_t size() const { return cached_ + tokens_.size(); }
  size_t cached() const { return cached_; }
  size_t page(size_t index) const { return block_table_[page_of(index)]; }
  size_t token(size_t index) const { return tokens_[index - cached_]; }
  std::span<const int32_t> tokens(Range indices) const {
    return std::span(tokens_).subspan(indices.begin - cached_, indices.size());
  }
  int32_t column(size_t index) const {
    return index < cached_ ? static_cast<int32_t>(index) : columns_[token(index)];
  }
  bool has_hole() const { return static_cast<size_t>(column(size() - 1) - column(0)) >= size(); }

  // These take a token of the run. Padding is not on the path, and stands with its parent.
  size_t index_of(size_t token) const { return first_index_ + step_ * (token - first_token_); }
  Range visible_to(size_t token) const {
    return window_ > 0 ? window_around(token) : Range{0, causal_ ? index_of(token) + 1 : size()};
  }

 private:
  Range window_around(size_t token) const;

  size_t cached_ = 0;
  const int32_t* block_table_ = nullptr;
  std::vector<int32_t> tokens_;
  const int32_t* columns_;
  size_t first_token_;
  size_t first_index_;
  size_t step_;
  bool causal_;
  int64_t window_;
};

}  // namespace amx
