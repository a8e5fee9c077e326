#include "kernels/token_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "kernels/error.h"

namespace amx {
namespace {

constexpr int32_t kNoToken = -1;
// Past this, fp32 no longer tells one position from the next.
constexpr int64_t kMaxPosition = 1 << 24;

class TokenTree {
 public:
  explicit TokenTree(TokenPlan& plan) : plan_(plan) {}

  // The child of `parent` with this id and position, added unless one numbered `least` or more is
  // there already.
  int32_t child(int32_t parent, int64_t id, int64_t position, int32_t least = 0) {
    const Edge edge{parent, id, position};
    const auto added = static_cast<int32_t>(plan_.ids.size());
    // Most tokens directly follow their parent, and only the others need the map.
    const int32_t next = parent + 1;
    if (next < added) {
      if (next >= least &&
          edge == Edge{plan_.parents[next], plan_.ids[next], plan_.positions[next]}) {
        return next;
      }
      const auto [branch, is_new] = branches_.try_emplace(edge, added);
      if (!is_new) return branch->second;
    }
    plan_.parents.push_back(parent);
    plan_.ids.push_back(id);
    plan_.positions.push_back(position);
    return added;
  }

 private:
  using Edge = std::tuple<int32_t, int64_t, int64_t>;

  TokenPlan& plan_;
  std::map<Edge, int32_t> branches_;
};

void check(const Batch& batch, const PlanRules& rules) {
  size_t total = 0;
  for (size_t row = 0; row < batch.ids.rows; ++row) {
    size_t length = 0;
    for (size_t column = 0; column < batch.ids.columns; ++column) {
      const int64_t attended = batch.mask[row][column];
      if (attended == 0) continue;
      require(attended == 1, "attention_mask[", row, ", ", column, "] is ", attended,
              ", and must be 0 or 1");
      const int64_t id = batch.ids[row][column];
      require(id >= 0 && id < rules.vocab_size, "input_ids[", row, ", ", column, "] is ", id,
              ", outside the vocabulary of ", rules.vocab_size);
      if (batch.positions.data != nullptr) {
        const int64_t position = batch.positions[row][column];
        require(position >= 0 && position < kMaxPosition, "position_ids[", row, ", ", column,
                "] is ", position, ", outside 0 to ", kMaxPosition);
      }
      ++length;
    }
    require(length <= rules.max_length, "row ", row, " has ", length,
            " tokens, and the model's limit is ", rules.max_length);
    total += std::max<size_t>(length, 1);
    require(total <= kMaxRunTokens, "the batch has more than ", kMaxRunTokens,
            " tokens, the limit for one run: split it");
  }
}

// The attended columns of a row that its result depends on.
std::vector<size_t> needed_columns(const Batch& batch, size_t row, const PlanRules& rules) {
  std::vector<size_t> columns;
  for (size_t column = 0; column < batch.ids.columns; ++column) {
    if (batch.mask[row][column] != 0) columns.push_back(column);
  }
  while (rules.pooling == Pooling::kLastNotPad && columns.size() > 1 &&
         batch.ids[row][columns.back()] == rules.pad_id) {
    columns.pop_back();
  }
  return columns;
}

}  // namespace

TokenPlan plan_tokens(const Batch& batch, const PlanRules& rules, bool prefix_is_cached) {
  check(batch, rules);
  const bool pooled = rules.pooling != Pooling::kNone;
  const auto cached = static_cast<int32_t>(prefix_is_cached ? rules.prefix.size() : 0);
  TokenPlan plan;
  plan.cached = cached;
  plan.rows.assign(pooled ? batch.ids.rows : batch.ids.rows * batch.ids.columns, kNoToken);

  TokenTree tree(plan);
  for (int32_t i = 0; i < std::ssize(rules.prefix); ++i) tree.child(i - 1, rules.prefix[i], i);

  for (size_t row = 0; row < batch.ids.rows; ++row) {
    const std::vector<size_t> columns = needed_columns(batch, row, rules);
    const auto position = [&](size_t column) {
      return batch.positions.data != nullptr ? batch.positions[row][column]
                                             : static_cast<int64_t>(column);
    };
    int32_t token = kNoToken;
    for (const size_t column : columns) {
      // The cache holds keys and values only, so a pooled token cannot come from it.
      token = tree.child(token, batch.ids[row][column], position(column) - position(columns[0]),
                         column == columns.back() ? cached : 0);
      if (!pooled) plan.rows[row * batch.ids.columns + column] = token;
    }
    if (pooled) {
      plan.rows[row] = (columns.empty() ? tree.child(kNoToken, 0, 0, cached) : token) - cached;
    }
  }

  plan.ids.erase(plan.ids.begin(), plan.ids.begin() + cached);
  plan.positions.erase(plan.positions.begin(), plan.positions.begin() + cached);
  plan.parents.erase(plan.parents.begin(), plan.parents.begin() + cached);
  return plan;
}

}  // namespace amx
