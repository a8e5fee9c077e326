#include "kernels/token_groups.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace amx {
namespace {

// For each token, the first of those that it is tied to: through parents, or through a row whose
// padding may draw on all its places.
std::vector<size_t> find_roots(const Plan& plan) {
  std::vector<size_t> roots(plan.tokens());
  std::iota(roots.begin(), roots.end(), 0);
  const auto root_of = [&](size_t token) {
    while (roots[token] != token) token = roots[token] = roots[roots[token]];
    return token;
  };
  const auto tie = [&](size_t one, size_t other) {
    const auto [first, last] = std::minmax({root_of(one), root_of(other)});
    roots[last] = first;
  };
  for (size_t token = 0; token < roots.size(); ++token) {
    if (plan.parents[token] >= 0) tie(token, plan.parents[token]);
  }
  for (size_t row = 0; row < plan.places.rows; ++row) {
    for (size_t i = 1; i < plan.places.columns; ++i) tie(plan.places[row][0], plan.places[row][i]);
  }
  for (size_t token = 0; token < roots.size(); ++token) roots[token] = root_of(token);
  return roots;
}

size_t count_groups(size_t tokens, const GroupSizes& sizes, size_t threads) {
  const size_t most = std::max<size_t>(1, tokens / sizes.least);
  const size_t wanted = round_up(ceil_div(tokens, sizes.best), threads);
  return wanted <= most ? wanted : most < threads ? most : round_down(most, threads);
}

// Turns each root's number of tokens into its group.
void assign_groups(std::vector<size_t>& of_root, const GroupSizes& sizes, size_t threads) {
  const auto is_long = [&](size_t tokens) { return tokens > sizes.most; };
  size_t left = 0;
  for (const size_t tokens : of_root) left += is_long(tokens) ? 0 : tokens;
  const bool joins_long = left < sizes.least;
  size_t groups_left = joins_long ? 1 : count_groups(left, sizes, threads);

  size_t group = joins_long ? 0 : 1;
  size_t filled = 0;
  for (size_t& root : of_root) {
    const size_t tokens = std::exchange(root, 0);
    if (tokens == 0 || is_long(tokens)) continue;
    const bool is_full = (filled + tokens / 2) * groups_left >= filled + left;
    if (is_full && groups_left > 1 && std::min(filled, left) >= sizes.least / 2) {
      ++group;
      --groups_left;
      filled = 0;
    }
    root = group;
    filled += tokens;
    left -= tokens;
  }
}

}  // namespace

class Grouping {
 public:
  Grouping(const Plan& plan, const GroupSizes& sizes, size_t threads)
      : roots_(find_roots(plan)), of_root_(plan.tokens()), in_group_(plan.tokens()) {
    for (const size_t root : roots_) ++of_root_[root];
    assign_groups(of_root_, sizes, threads);
    for (size_t token = 0; token < plan.tokens(); ++token) add_token(plan, token);
    for (size_t row = 0; row < plan.places.rows; ++row) {
      for (const int32_t token : std::span(plan.places[row], plan.places.columns))
        group_of(token).places_.push_back(in_group_[token]);
    }
    for (const auto [token, page] : plan.stores)
      group_of(token).stores_.push_back({in_group_[token], page});
    for (const auto [token, state, first_slot] : plan.state_stores)
      group_of(token).state_stores_.push_back({in_group_[token], state, first_slot});
  }

  void add_query(int64_t token, size_t number) {
    TokenGroup& group = group_of(token);
    group.query_rows.push_back(in_group_[token]);
    group.query_tokens.push_back(token);
    group.query_numbers.push_back(static_cast<int64_t>(number));
  }

  std::vector<TokenGroup> groups;

 private:
  TokenGroup& group_of(size_t token) {
    const size_t number = of_root_[roots_[token]];
    if (number >= groups.size()) groups.resize(number + 1);
    return groups[number];
  }

  void add_token(const Plan& plan, size_t token) {
    TokenGroup& group = group_of(token);
    const int32_t parent = plan.parents[token];
    in_group_[token] = static_cast<int32_t>(group.tokens.size());
    group.tokens.push_back(static_cast<int64_t>(token));
    group.parents_.push_back(parent >= 0 ? in_group_[parent] : parent);
    group.columns_.push_back(plan.columns[token]);
    group.padding_ += plan.is_padding(token) ? 1 : 0;
  }

  std::vector<size_t> roots_;
  std::vector<size_t> of_root_;
  std::vector<int32_t> in_group_;
};

Plan TokenGroup::plan(const Plan& whole) const {
  Plan part = whole;
  part.parents = parents_;
  part.columns = columns_;
  part.padding = padding_;
  const size_t width = whole.places.columns;
  part.places = {places_.data(), places_.empty() ? 0 : places_.size() / width, width};
  part.stores = stores_;
  part.copies = {};
  part.state_stores = state_stores_;
  return part;
}

std::vector<TokenGroup> group_tokens(const Plan& plan, std::span<const int64_t> query_rows,
                                     const GroupSizes& sizes, size_t threads) {
  Grouping grouping(plan, sizes, threads);
  for (size_t i = 0; i < query_rows.size(); ++i) grouping.add_query(query_rows[i], i);
  std::vector<TokenGroup> groups = std::move(grouping.groups);
  std::erase_if(groups, [](const TokenGroup& group) { return group.tokens.empty(); });
  std::ranges::sort(groups, std::greater(),
                    [](const TokenGroup& group) { return group.tokens.size(); });
  return groups;
}

}  // namespace amx
