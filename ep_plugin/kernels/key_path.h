// Which keys a query sees. They all lie on one path of the token tree (token_plan.h).
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/backend.h"

namespace amx {

// Only padding can see none: in an empty row, before a causal row's start, or beyond a window.
bool sees_a_key(const AttentionJob& job, size_t query);

// Cuts the rows of job.q that see a key into runs of at most `most` tokens. Each is the child of
// the one before or, in a run of padding, lies further along the same gap.
std::vector<Range> query_runs(const AttentionJob& job, size_t most);

// The tokens of one row of the batch: up to a run's last query or, if attention is bidirectional,
// to the row's end.
class KeyPath {
 public:
  KeyPath(const AttentionJob& job, Range queries);

  size_t size() const { return cached_ + rows_.size(); }
  // One head of a token. Those of its keys come first, and then those of its values.
  const float* head(size_t index, size_t head) const {
    if (index >= cached_) return rows_[index - cached_] + head * head_size_;
    return pages_.head(block_table_[index / kPageTokens], index % kPageTokens, head);
  }
  // That of the page which begins at `index`, if the page is full and the cache has room for one.
  std::optional<EncodedPage> encoded_page(size_t index, size_t kv_head) const {
    if (index + kPageTokens > cached_ || pages_.encoded_floats == 0) return std::nullopt;
    return pages_.encoded(block_table_[index / kPageTokens], kv_head);
  }
  int32_t column(size_t index) const {
    return index < cached_ ? static_cast<int32_t>(index) : columns_[index - cached_];
  }

  // Where a row of job.q stands on the path. Padding is not on it, and stands with its parent.
  size_t index_of(size_t query) const { return first_index_ + step_ * (query - first_query_); }
  int32_t column_of(size_t query) const { return query_columns_[query - first_query_]; }
  Range visible_to(size_t query) const {
    return window_ > 0 ? window_around(query) : Range{0, causal_ ? index_of(query) + 1 : size()};
  }

 private:
  Range window_around(size_t query) const;

  // The path's first tokens lie in pages, and the others in job.kv.
  size_t cached_ = 0;
  KvPages pages_;
  const int32_t* block_table_ = nullptr;
  std::vector<const float*> rows_;
  std::vector<int32_t> columns_;
  size_t head_size_;
  size_t first_query_;
  const int32_t* query_columns_;
  size_t first_index_;
  size_t step_;
  bool causal_;
  int64_t window_;
};

}  // namespace amx
