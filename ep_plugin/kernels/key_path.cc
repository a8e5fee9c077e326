#include "kernels/key_path.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace amx {
namespace {

// Whether the token after this one is attended, and its child.
bool is_followed(const Plan& plan, size_t token) {
  return !plan.is_padding(token + 1) && plan.parents[token + 1] == static_cast<int32_t>(token);
}

bool continues_run(const Plan& plan, const AttentionSpec& spec, size_t before, size_t token) {
  if (token != before + 1) return false;
  if (!plan.is_padding(before)) return is_followed(plan, before);
  return plan.parents[token] == plan.parents[before] &&
         plan.columns[token] > plan.columns[before] && sees_a_key(plan, spec, token);
}

// Equal runs, so that none is a sliver.
void cut_up(Range chain, size_t most, std::vector<Range>& runs) {
  const size_t size = round_up(ceil_div(chain.size(), ceil_div(chain.size(), most)), kPageTokens);
  for (size_t first = chain.begin; first < chain.end; first += size)
    runs.push_back(chain.piece(first, size));
}

}  // namespace

bool sees_a_key(const Plan& plan, const AttentionSpec& spec, size_t token) {
  if (!plan.is_padding(token)) return true;
  const int32_t parent = plan.parents[token];
  if (!spec.padding_sees_keys || parent == kNoParent) return false;
  const auto is_near = [&](size_t key) {
    return spec.window == 0 ||
           std::cmp_less(std::abs(plan.columns[key] - plan.columns[token]), spec.window);
  };
  return is_near(parent) || (!plan.causal && is_followed(plan, parent) && is_near(parent + 1));
}

std::vector<Range> query_runs(const Plan& plan, const AttentionSpec& spec, QueryTokens queries,
                              size_t most) {
  std::vector<Range> runs;
  for (size_t begin = 0, end = 0; begin < queries.count; begin = end) {
    ++end;
    if (!sees_a_key(plan, spec, queries[begin])) continue;
    while (end < queries.count && continues_run(plan, spec, queries[end - 1], queries[end])) ++end;
    cut_up({begin, end}, most, runs);
  }
  return runs;
}

std::vector<Range> store_runs(const Plan& plan, size_t most) {
  const auto continues = [&](size_t store) {
    const int32_t before = plan.stores[store - 1].token;
    return plan.stores[store].token == before + 1 && is_followed(plan, before);
  };
  std::vector<Range> runs;
  for (size_t begin = 0, end = 0; begin < plan.stores.size(); begin = end) {
    ++end;
    while (end < plan.stores.size() && continues(end)) ++end;
    cut_up({begin, end}, most, runs);
  }
  return runs;
}

KeyPath::KeyPath(const Plan& plan, size_t window, Range run)
    : columns_(plan.columns.data()),
      first_token_(run.begin),
      step_(plan.is_padding(run.begin) ? 0 : 1),
      causal_(plan.causal),
      window_(static_cast<int64_t>(window)) {
  size_t own = run.end - 1;
  if (plan.is_padding(own)) own = plan.parents[own];
  size_t last = own;
  while (!causal_ && is_followed(plan, last)) ++last;

  size_t index = 0;
  auto token = static_cast<int32_t>(last);
  for (; token >= 0; token = plan.parents[token]) ++index;
  if (token != kNoParent) {
    const CachedStart& start = plan.starts[start_of_parent(token)];
    cached_ = start.tokens;
    block_table_ = plan.block_table.data() + start.first_entry;
  }
  first_index_ = cached_ + index - 1 - (last - own) - step_ * (run.size() - 1);
  tokens_.resize(index);
  for (token = static_cast<int32_t>(last); token >= 0; token = plan.parents[token])
    tokens_[--index] = token;
}

Range KeyPath::window_around(size_t token) const {
  const auto first_from = [&](int64_t least) -> size_t {
    if (!has_hole()) return std::clamp<int64_t>(least - column(0), 0, static_cast<int64_t>(size()));
    if (std::cmp_less(least, cached_)) return std::max<int64_t>(least, 0);
    const auto column_of = [&](int32_t key) { return columns_[key]; };
    return cached_ + (std::ranges::lower_bound(tokens_, least, {}, column_of) - tokens_.begin());
  };
  return {first_from(columns_[token] - window_ + 1),
          causal_ ? index_of(token) + 1 : first_from(columns_[token] + window_)};
}

}  // namespace amx
