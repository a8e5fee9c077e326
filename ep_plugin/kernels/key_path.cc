#include "kernels/key_path.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace amx {
namespace {

// Whether the token after this one is attended, and its child.
bool is_followed(const AttentionJob& job, size_t token) {
  return !job.is_padding(token + 1) && job.parents[token + 1] == static_cast<int32_t>(token);
}

bool continues_run(const AttentionJob& job, size_t query) {
  const size_t before = job.token_of(query - 1);
  const size_t token = job.token_of(query);
  if (token != before + 1) return false;
  if (!job.is_padding(before)) return is_followed(job, before);
  return job.parents[token] == job.parents[before] && job.columns[token] > job.columns[before] &&
         sees_a_key(job, query);
}

}  // namespace

bool sees_a_key(const AttentionJob& job, size_t query) {
  const size_t token = job.token_of(query);
  if (!job.is_padding(token)) return true;
  const int32_t parent = job.parents[token];
  if (!job.padding_sees_keys || parent == kNoParent) return false;
  const auto is_near = [&](size_t key) {
    return job.window == 0 ||
           std::cmp_less(std::abs(job.columns[key] - job.columns[token]), job.window);
  };
  return is_near(parent) || (!job.causal && is_followed(job, parent) && is_near(parent + 1));
}

std::vector<Range> query_runs(const AttentionJob& job, size_t most) {
  std::vector<Range> runs;
  for (size_t begin = 0, end = 0; begin < job.q.rows; begin = end) {
    ++end;
    if (!sees_a_key(job, begin)) continue;
    while (end < job.q.rows && continues_run(job, end)) ++end;
    // Equal runs of whole vectors, so that none is a sliver.
    const Range chain{begin, end};
    const size_t size = round_up(ceil_div(chain.size(), ceil_div(chain.size(), most)), 16);
    for (size_t first = begin; first < end; first += size) runs.push_back(chain.piece(first, size));
  }
  return runs;
}

KeyPath::KeyPath(const AttentionJob& job, Range queries)
    : pages_(job.pages),
      head_size_(job.heads.size),
      first_query_(queries.begin),
      query_columns_(job.columns + job.token_of(queries.begin)),
      step_(job.is_padding(job.token_of(queries.begin)) ? 0 : 1),
      causal_(job.causal),
      window_(static_cast<int64_t>(job.window)) {
  size_t own = job.token_of(queries.end - 1);
  if (job.is_padding(own)) own = job.parents[own];
  size_t last = own;
  while (!causal_ && is_followed(job, last)) ++last;

  size_t index = 0;
  auto token = static_cast<int32_t>(last);
  for (; token >= 0; token = job.parents[token]) ++index;
  if (token != kNoParent) {
    const CachedStart& start = job.starts[start_of_parent(token)];
    cached_ = start.tokens;
    block_table_ = job.block_table + start.first_entry;
  }
  first_index_ = cached_ + index - 1 - (last - own) - step_ * (queries.size() - 1);
  rows_.resize(index);
  columns_.resize(index);
  for (token = static_cast<int32_t>(last); token >= 0; token = job.parents[token]) {
    --index;
    rows_[index] = job.kv[token];
    columns_[index] = job.columns[token];
  }
}

Range KeyPath::window_around(size_t query) const {
  const bool has_hole = static_cast<size_t>(columns_.back() - column(0)) >= size();
  const auto first_from = [&](int64_t least) -> size_t {
    if (!has_hole) return std::clamp<int64_t>(least - column(0), 0, static_cast<int64_t>(size()));
    if (std::cmp_less(least, cached_)) return std::max<int64_t>(least, 0);
    return cached_ + (std::ranges::lower_bound(columns_, least) - columns_.begin());
  };
  return {first_from(column_of(query) - window_ + 1),
          causal_ ? index_of(query) + 1 : first_from(column_of(query) + window_)};
}

}  // namespace amx
