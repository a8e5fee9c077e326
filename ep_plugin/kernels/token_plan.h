// Turns a padded batch into the tokens that must be computed. They form a tree: a token's parent is
// the one before it in its row, and it attends to its ancestors. Rows that begin alike share a
// path.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/matrix.h"

namespace amx {

// Attended tokens in one run. Activations take some 32 KB a token in Qwen3-0.6B: 4 GB at the limit.
inline constexpr size_t kMaxRunTokens = 131072;

enum class Pooling : uint8_t { kNone, kLast, kLastNotPad };

struct PlanRules {
  int64_t vocab_size = 0;
  size_t max_length = 0;
  Pooling pooling = Pooling::kNone;
  int64_t pad_id = -1;
  // Becomes the first tokens of every plan, whether or not a row begins with it. Needs pooling.
  std::vector<int64_t> prefix;
};

struct Batch {
  Matrix<const int64_t> ids;
  Matrix<const int64_t> mask;
  Matrix<const int64_t> positions = {};  // optional
};

struct TokenPlan {
  // Tokens that an earlier run computed. The lists below leave them out, and parents count them.
  size_t cached = 0;
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<int32_t> parents;
  // Indices into the lists: each row's pooled token or, without pooling, each cell's token or -1.
  std::vector<int64_t> rows;
};

// Throws, naming the cause, on a bad id or mask value, and past a limit.
TokenPlan plan_tokens(const Batch& batch, const PlanRules& rules, bool prefix_is_cached);

}  // namespace amx
