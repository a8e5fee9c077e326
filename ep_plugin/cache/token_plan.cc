#include "cache/token_plan.h"

#include <map>
#include <utility>

#include "kernels/error.h"

namespace amx {
namespace {

constexpr int64_t kPadding = -1;

class TokenTree {
 public:
  struct Token {
    int32_t parent;
    int64_t id;
    int64_t position;
    int32_t column;

    auto operator<=>(const Token&) const = default;
  };

  explicit TokenTree(TokenPlan& plan) : plan_(plan) {}

  int32_t add(const Token& token) {
    plan_.parents.push_back(token.parent);
    plan_.ids.push_back(token.id);
    plan_.positions.push_back(token.position);
    plan_.columns.push_back(token.column);
    return size() - 1;
  }

  int32_t find_or_add(const Token& token) {
    // Most tokens directly follow their parent, and only the others need the map.
    const int32_t next = std::max(token.parent + 1, 0);
    if (next < size()) {
      if (token == at(next)) return next;
      const auto [branch, is_new] = branches_.try_emplace(token, size());
      if (!is_new) return branch->second;
    }
    return add(token);
  }

 private:
  int32_t size() const { return static_cast<int32_t>(plan_.ids.size()); }
  Token at(int32_t index) const {
    return {plan_.parents[index], plan_.ids[index], plan_.positions[index], plan_.columns[index]};
  }

  TokenPlan& plan_;
  std::map<Token, int32_t> branches_;
};

bool picks_one(Pooling pooling) { return pooling != Pooling::kNone && pooling != Pooling::kMarked; }

bool is_marked(const Batch& batch, size_t row, size_t column) {
  return batch.logits_mask.data != nullptr && batch.logits_mask[row][column] != 0;
}

int64_t position_of(const Batch& batch, size_t row, size_t column) {
  return batch.positions.data != nullptr ? batch.positions[row][column]
                                         : static_cast<int64_t>(column);
}

// Returns the number of attended tokens.
size_t check_row(const Batch& batch, size_t row, const PlanRules& rules) {
  size_t length = 0;
  for (size_t column = 0; column < batch.ids.columns; ++column) {
    // Each message's parts are copied here, so that the loop can keep its own in registers.
    const auto check = [&](bool fits, const char* name, int64_t value, auto... rule) {
      if (fits) [[likely]]
        return;
      throw std::invalid_argument(join(name, "[", row, ", ", +column, "] is ", value, rule...));
    };
    const int64_t attended = batch.mask[row][column];
    if (is_marked(batch, row, column)) {
      const int64_t mark = batch.logits_mask[row][column];
      check(mark == 1 && attended != 0, "logits_mask", mark,
            ", and must be 0, or 1 at an attended token");
    }
    if (attended == 0) continue;
    check(attended == 1, "attention_mask", attended, ", and must be 0 or 1");
    const int64_t id = rules.token_of(batch.ids[row][column]);
    check(id >= 0 && id < rules.vocab_size, "input_ids", id, ", outside the vocabulary of ",
          rules.vocab_size);
    const int64_t position = position_of(batch, row, column);
    check(position >= 0 && position < kMaxPosition, "position_ids", position, ", outside 0 to ",
          kMaxPosition);
    ++length;
  }
  require(length <= rules.max_length, "row ", row, " has ", length,
          " tokens, and the model's limit is ", rules.max_length);
  return length;
}

size_t pooled_column(const Batch& batch, size_t row, const PlanRules& rules, size_t first_column) {
  if (rules.pooling == Pooling::kFirst) return first_column;
  const auto is_eligible = [&](size_t column) {
    return batch.mask[row][column] != 0 && (rules.pooling != Pooling::kLastNotPad ||
                                            rules.token_of(batch.ids[row][column]) != rules.pad_id);
  };
  size_t column = batch.ids.columns - 1;
  while (column > first_column && !is_eligible(column)) --column;
  return column;
}

size_t pooled_place(const Batch& batch, size_t row, const PlanRules& rules, size_t length) {
  size_t column = batch.ids.columns - 1;
  if (rules.pooled_place == Place::kFirst) return 0;
  if (rules.pooled_place == Place::kCounted && length > 0) return length - 1;
  if (rules.pooled_place == Place::kLastNotPad) {
    while (column > 0 && batch.ids[row][column] == rules.pad_id) --column;
  }
  return column;
}

RowStart find_row_start(const Batch& batch, size_t row, const PlanRules& rules) {
  RowStart start;
  start.length = check_row(batch, row, rules);
  const int64_t* mask = batch.mask[row];
  const bool pools_a_place = rules.pooled_place != Place::kNone && !rules.skips_padding;
  if (pools_a_place) start.pooled_column = pooled_place(batch, row, rules, start.length);
  start.computes_padding =
      start.length < batch.ids.columns && !rules.skips_padding &&
      (rules.shows_padding || (pools_a_place && mask[start.pooled_column] == 0));
  if (start.length == 0) return start;
  const auto first = static_cast<size_t>(std::find(mask, mask + batch.ids.columns, 1) - mask);
  start.first_column = first;
  start.end_column = batch.ids.columns;
  if (start.computes_padding) return start;
  size_t wanted = first;
  if (picks_one(rules.pooling)) {
    if (!pools_a_place) start.pooled_column = pooled_column(batch, row, rules, first);
    wanted = start.pooled_column;
    if (rules.causal) start.end_column = wanted + 1;
  } else {
    while (wanted < start.end_column && !is_marked(batch, row, wanted)) ++wanted;
  }
  if (!rules.can_reuse()) return start;

  const int64_t shift = position_of(batch, row, first) - static_cast<int64_t>(first);
  size_t end = first;
  while (end < start.end_column && mask[end] != 0 &&
         position_of(batch, row, end) == static_cast<int64_t>(end) + shift) {
    ++end;
  }
  start.ids = {batch.ids[row] + first, end - first};
  start.reusable = std::min(end, wanted) - first;
  return start;
}

void check_run_size(size_t tokens) {
  require(tokens <= kMaxRunTokens, "the batch has more than ", kMaxRunTokens,
          " tokens, the limit for one run: split it");
}

TokenTree::Token token_at(const Batch& batch, size_t row, size_t column, const RowStart& start,
                          int32_t parent) {
  return {parent, batch.ids[row][column],
          position_of(batch, row, column) - position_of(batch, row, start.first_column),
          static_cast<int32_t>(column) - static_cast<int32_t>(start.first_column)};
}

// Exporters' graphs take a negative id from the vocabulary's end, and callers give padding a
// position of -1.
void check_padding(const Batch& batch, size_t row, size_t column, const PlanRules& rules) {
  const int64_t id = batch.ids[row][column];
  require(id >= -rules.vocab_size && id < rules.vocab_size, "input_ids[", row, ", ", column,
          "] is ", id, ", outside the vocabulary of ", rules.vocab_size);
  const int64_t position = position_of(batch, row, column);
  require(position > -kMaxPosition && position < kMaxPosition, "position_ids[", row, ", ", column,
          "] is ", position, ", further from 0 than ", kMaxPosition);
}

// Of the places with the pad id, the first is computed and the others repeat it. A pooled place is
// computed all the same. So is all of an empty row, whose places see only each other.
void add_padding(const Batch& batch, size_t row, const PlanRules& rules, const RowStart& start,
                 TokenTree& tree, TokenPlan& plan) {
  const std::span<const int32_t> attended = plan.tokens_of(row);
  const size_t first_cell = row * batch.ids.columns;
  int32_t parent = rules.causal || attended.empty() ? kNoParent : attended.front();
  auto next = attended.begin();
  std::optional<int32_t> first_pad;
  for (size_t column = 0; column < batch.ids.columns; ++column) {
    const bool is_pad = batch.ids[row][column] == rules.pad_id && !attended.empty();
    int32_t token = 0;
    if (batch.mask[row][column] != 0) {
      token = parent = *next++;
    } else if (is_pad && first_pad && column != start.pooled_column) {
      token = *first_pad;
    } else {
      check_padding(batch, row, column, rules);
      check_run_size(plan.ids.size() + 1);
      token = tree.add(token_at(batch, row, column, start, parent));
      ++plan.padding;
      if (!rules.share) plan.cells.push_back(static_cast<int64_t>(first_cell + column));
      if (is_pad && !first_pad) first_pad = token;
    }
    plan.places.push_back(token);
    if (rules.pooling == Pooling::kNone) {
      plan.rows[first_cell + column] = token;
    } else if (column == start.pooled_column) {
      plan.rows[row] = token;
    }
  }
}

// Padding repeats the attended token before it, or else the first. So a graph that takes a row's
// first or last place finds an attended token there.
void repeat_attended(std::span<int64_t> row) {
  const auto first = std::ranges::find_if(row, [](int64_t token) { return token != kPadding; });
  int64_t nearest = first != row.end() ? *first : kPadding;
  for (int64_t& token : row) token = nearest = token != kPadding ? token : nearest;
}

}  // namespace

std::vector<RowStart> find_row_starts(const Batch& batch, const PlanRules& rules) {
  require(std::cmp_less_equal(batch.ids.columns, kMaxPosition), "input_ids has ", batch.ids.columns,
          " columns, and the limit is ", kMaxPosition);
  check_run_size(batch.ids.rows);  // Even an empty row counts as a token.
  std::vector<RowStart> starts(batch.ids.rows);
  for (size_t row = 0; row < starts.size(); ++row) starts[row] = find_row_start(batch, row, rules);
  return starts;
}

TokenPlan plan_tokens(const Batch& batch, const PlanRules& rules, std::span<const RowStart> starts,
                      std::span<const int64_t> prefix) {
  size_t uncached = 0;
  for (const RowStart& start : starts) uncached += std::max<size_t>(start.length - start.cached, 1);
  check_run_size(uncached);
  const bool picks = picks_one(rules.pooling);
  TokenPlan plan;
  if (picks) plan.rows.resize(starts.size());
  if (rules.pooling == Pooling::kNone)
    plan.rows.assign(starts.size() * batch.ids.columns, kPadding);

  TokenTree tree(plan);
  for (int32_t i = 0; i < std::ssize(prefix); ++i) tree.add({i - 1, prefix[i], i, i});
  const auto place = [&](const TokenTree::Token& token, size_t cell) {
    if (rules.share) return tree.find_or_add(token);
    plan.cells.push_back(static_cast<int64_t>(cell));
    return tree.add(token);
  };

  for (size_t row = 0; row < starts.size(); ++row) {
    const RowStart& start = starts[row];
    const size_t first_cell = row * batch.ids.columns;
    if (start.length == 0 && picks && !start.computes_padding)
      plan.rows[row] = place({kNoParent, 0, 0, 0}, first_cell);
    int32_t token = start.parent;
    for (size_t column = start.first_column + start.cached; column < start.end_column; ++column) {
      if (batch.mask[row][column] == 0) continue;
      token = place(token_at(batch, row, column, start, token), first_cell + column);
      plan.paths.push_back(token);
      if (rules.pooling == Pooling::kNone) {
        plan.rows[first_cell + column] = token;
      } else if (picks && column == start.pooled_column) {
        plan.rows[row] = token;
      } else if (is_marked(batch, row, column)) {
        plan.rows.push_back(token);
      }
    }
    plan.path_bounds.push_back(plan.paths.size());
  }
  for (size_t row = 0; row < starts.size(); ++row) {
    if (starts[row].computes_padding) {
      add_padding(batch, row, rules, starts[row], tree, plan);
    } else if (rules.pooling == Pooling::kNone && rules.reads_padding()) {
      repeat_attended(std::span(plan.rows).subspan(row * batch.ids.columns, batch.ids.columns));
    }
  }
  for (int64_t& id : plan.ids) id = rules.token_of(id);
  return plan;
}

}  // namespace amx
