// What attention reads and writes.
#pragma once

#include <optional>

#include "kernels/common/head_array.h"
#include "kernels/common/operand.h"
#include "kernels/key_path.h"

namespace amx::AMX_BACKEND {

// One head of one row of the queries.
struct Query {
  uint32_t row;
  uint32_t token;
  uint32_t head;
};

// Rows of fp32, or else the bf16 tiles of the GEMM that follows.
struct AttentionOutput {
  Matrix<float> rows = {};
  std::optional<Operand> operand = std::nullopt;

  // Writes value(slot) for each of the head's channels.
  template <class Value>
  void store(Query query, size_t size, const Value& value) const {
    const size_t first = query.head * size;
    if (!operand) {
      float* to = rows[query.row] + first;
      return for_each_slot(size, [&](auto at) { at.store(value(at), to); });
    }
    const float* input_scales = operand->weights().input_scales + first;
    store_tile_rows(
        size, [&](auto at) { return value(at) * at.load(input_scales); },
        operand->tile_row(query.row, first));
  }

  void prefetch(Query query, size_t size) const {
    const size_t first = query.head * size;
    if (!operand) return prefetch_to_write(rows[query.row] + first, size);
    for (size_t i = first; i < first + size; i += PageLayout::kStepChannels)
      prefetch_to_write(operand->tile_row(query.row, i));
  }
};

struct Attending {
  const AttentionSpec& spec;
  const Plan& plan;
  HeadArray q;
  HeadArray kv;  // the heads of the keys, and then those of the values
  QueryTokens queries;
  AttentionOutput out;
};

// One KV head along a path.
struct HeadPath {
  const Attending& job;
  const KeyPath& path;
  size_t kv_head;

  size_t size() const { return job.spec.heads.size; }
  PageLayout layout() const { return {size()}; }

  std::byte* cached_page(size_t index) const {
    return job.spec.pages.head(path.page(index), kv_head);
  }
  // The 16-bit page that begins at `first`, if the cache holds all of it.
  const std::byte* whole_page(size_t first) const {
    return first >= kExactTokens && first + kPageTokens <= path.cached() ? cached_page(first)
                                                                         : nullptr;
  }

  // A key or a value that lies in the run, or in an exact page.
  HeadRow row(size_t index, bool is_value) const {
    if (index < path.cached())
      return {cached_page(index) + layout().exact_row(slot_of(index), is_value), false};
    return job.kv.row(path.token(index), head_in_run(is_value));
  }

  // Calls visit(index, row) for some of those.
  template <class Visit>
  void for_each_row(Range indices, bool is_value, const Visit& visit) const {
    size_t index = indices.begin;
    for (; index < std::min(indices.end, path.cached()); ++index)
      visit(index, row(index, is_value));
    if (index == indices.end) return;
    HeadArray array = job.kv;  // A copy, which no store can alias.
    array.data = array.at(0, head_in_run(is_value));
    for (const int32_t token : path.tokens({index, indices.end})) {
      if (array.is_scattered()) prefetch(array.at(token + kPageTokens, 0), array.head_stride);
      visit(index++, array.row(token, 0));
    }
  }

  size_t head_in_run(bool is_value) const {
    return is_value ? job.spec.heads.keys + kv_head : kv_head;
  }
};

}  // namespace amx::AMX_BACKEND
