// Turns a padded batch into the tokens that must be computed. They form a tree: a token's parent is
// the one before it in its row, and under a causal mask it attends to its ancestors. Rows
// that begin alike can then share a path, and a row's start may come from a cache. Padding is
// computed only where the model's outputs show it, and then as leaves that no other token sees.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/matrix.h"
#include "kernels/plan.h"

namespace amx {

// Uncached tokens in one run. Activations take some 32 KB a token in Qwen3-0.6B: 4 GB at the limit.
inline constexpr size_t kMaxRunTokens = 131072;
// Past this, fp32 no longer tells one position from the next.
inline constexpr int64_t kMaxPosition = 1 << 24;
// The bits of an id above these can name a scope. Rows share a token, in the tree or through a
// cache, only if their ids are equal up to there, scopes and all. No result depends on a scope.
inline constexpr int kTokenBits = 24;

enum class Pooling : uint8_t { kFirst, kLast, kLastNotPad, kMarked, kNone };

// A place that a graph pools whether or not it is attended.
enum class Place : uint8_t { kNone, kFirst, kLast, kLastNotPad, kCounted };

struct PlanRules {
  int64_t vocab_size = 0;
  size_t max_length = 0;
  Pooling pooling = Pooling::kNone;
  Place pooled_place = Place::kNone;
  bool shows_padding = false;  // The outputs hold a result for every place.
  bool skips_padding = false;  // The caller reads none of those, and pools among attended tokens.
  std::optional<int64_t> pad_id = std::nullopt;
  bool causal = true;
  bool share = true;  // Only if causal. Without it, each row's tokens are consecutive.
  bool scoped = false;

  int64_t token_of(int64_t id) const { return scoped && id > 0 ? id % (1 << kTokenBits) : id; }

  bool reads_padding() const { return shows_padding || pooled_place != Place::kNone; }

  // Whether a token can be left out because an earlier run has kept its keys and values.
  bool can_reuse() const { return share && pooling != Pooling::kNone; }
};

struct Batch {
  Matrix<const int64_t> ids;
  Matrix<const int64_t> mask;
  Matrix<const int64_t> positions = {};    // optional
  Matrix<const int64_t> logits_mask = {};  // for Pooling::kMarked
};

struct RowStart {
  size_t first_column = 0;
  size_t end_column = 0;     // Later tokens change no result.
  size_t pooled_column = 0;  // if the pooling picks one
  size_t length = 0;         // attended tokens
  bool computes_padding = false;
  // The row's first ids, up to a hole in the mask or a jump in the positions. Their keys and values
  // depend on these ids alone, so only they can be cached.
  std::span<const int64_t> ids;
  // Those before the first token whose result is wanted. A cache holds no results.
  size_t reusable = 0;

  // A cache sets these: how many its pages hold, how many of those it supplies, which for want of a
  // recurrent state may be fewer, and the parent that stands for them.
  size_t paged = 0;
  size_t cached = 0;
  int32_t parent = kNoParent;
};

struct TokenPlan {
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<int32_t> parents;
  std::vector<int32_t> columns;  // from the row's first attended token
  std::vector<int64_t> cells;    // without sharing: where each lies in the flattened batch
  // Indices into the lists: the pooled tokens or, without pooling, each cell's token or -1.
  std::vector<int64_t> rows;
  // Each row's tokens after its cached start, one row after the other.
  std::vector<int32_t> paths;
  std::vector<size_t> path_bounds = {0};
  // As in Plan.
  size_t padding = 0;
  std::vector<int32_t> places;

  std::span<const int32_t> tokens_of(size_t row) const {
    return {paths.data() + path_bounds[row], paths.data() + path_bounds[row + 1]};
  }
};

inline size_t common_length(std::span<const int64_t> one, std::span<const int64_t> other) {
  return static_cast<size_t>(std::ranges::mismatch(one, other).in1 - one.begin());
}

// Both throw, naming the cause, on bad input and past a limit.
std::vector<RowStart> find_row_starts(const Batch& batch, const PlanRules& rules);
// `prefix` becomes the plan's first tokens, whether or not a row begins with it.
TokenPlan plan_tokens(const Batch& batch, const PlanRules& rules, std::span<const RowStart> starts,
                      std::span<const int64_t> prefix = {});

}  // namespace amx
