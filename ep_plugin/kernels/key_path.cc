#include "kernels/key_path.h"

#include <algorithm>
#include <utility>

namespace amx {
namespace {

bool follows_the_one_before(const AttentionJob& job, size_t row) {
  return row > 0 && job.parents[row] == static_cast<int32_t>(row - 1);
}

bool query_follows_the_one_before(const AttentionJob& job, size_t query) {
  if (job.query_rows == nullptr) return follows_the_one_before(job, query);
  const int64_t row = job.query_rows[query];
  return row == job.query_rows[query - 1] + 1 && follows_the_one_before(job, row);
}

}  // namespace

std::vector<Range> query_runs(const AttentionJob& job, size_t most) {
  std::vector<Range> runs;
  for (size_t begin = 0, end = 0; begin < job.q.rows; begin = end) {
    ++end;
    while (end < job.q.rows && query_follows_the_one_before(job, end)) ++end;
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
      causal_(job.causal),
      window_(static_cast<int64_t>(job.window)) {
  const size_t last_query = queries.end - 1;
  const size_t own = job.query_rows != nullptr ? job.query_rows[last_query] : last_query;
  size_t last = own;
  while (!causal_ && last + 1 < job.kv.rows && follows_the_one_before(job, last + 1)) ++last;

  size_t index = 0;
  auto token = static_cast<int32_t>(last);
  for (; token >= 0; token = job.parents[token]) ++index;
  if (token != kNoParent) {
    const CachedStart& start = job.starts[start_of_parent(token)];
    cached_ = start.tokens;
    block_table_ = job.block_table + start.first_entry;
  }
  first_index_ = cached_ + index - (last - own) - queries.size();
  rows_.resize(index);
  columns_.resize(index);
  for (token = static_cast<int32_t>(last); token >= 0; token = job.parents[token]) {
    --index;
    rows_[index] = job.kv[token];
    columns_[index] = job.columns[token];
  }
}

Range KeyPath::window_around(size_t own) const {
  const bool has_hole = static_cast<size_t>(columns_.back() - column(0)) >= size();
  const auto first_from = [&](int64_t least) -> size_t {
    if (!has_hole) return std::clamp<int64_t>(least - column(0), 0, static_cast<int64_t>(size()));
    if (std::cmp_less(least, cached_)) return std::max<int64_t>(least, 0);
    return cached_ + (std::ranges::lower_bound(columns_, least) - columns_.begin());
  };
  return {first_from(column(own) - window_ + 1),
          causal_ ? own + 1 : first_from(column(own) + window_)};
}

}  // namespace amx
