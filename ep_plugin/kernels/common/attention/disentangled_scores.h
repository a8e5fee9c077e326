// DeBERTa's two terms of a score: the query's product with a position key, and the key's with a
// position query, both chosen by the distance between them.
//
// Each is a small GEMM. A group of tokens lies in the lanes and meets the positions of all the
// distances that it needs, and each score then gathers its own product.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/common/attention/engine.h"
#include "kernels/common/panel_product.h"

namespace amx::AMX_BACKEND {

class DisentangledScores {
 public:
  // For the keys in `reach`, and `most` of the queries at a time.
  DisentangledScores(Scratch& scratch, const HeadPath& head, std::span<const Query> queries,
                     Range reach, size_t most)
      : head_(head),
        relative_(head.job.spec.relative),
        first_key_(reach.begin),
        queries_(scratch, most, head.size()),
        keys_(scratch, reach.size(), head.size()),
        terms_{scratch.take<float>(most * kKeyBlock), most, kKeyBlock} {
    for (size_t i = 0; i < round_up(reach.size(), kGroup); ++i) {
      const size_t key = std::min(reach.begin + i, reach.end - 1);
      keys_.columns[i] = head.path.column(key);
      if (relative_.queries.data != nullptr)
        keys_.set(i, head.row(key, false), query_factor(head.job.spec));
    }
    const auto [first, last] = std::ranges::minmax(queries, {}, [&](Query q) { return column(q); });
    const Span all = distances({column(first), column(last)}, keys_.span({0, reach.size()}));
    products_ = scratch.take<float>(all.size() * kGroup);
  }

  void set_query(size_t index, Query query, HeadRow row) const {
    queries_.columns[index] = column(query);
    queries_.set(index, row, head_.job.q.is_bf16 ? 1 : query_factor(head_.job.spec));
  }

  // The terms of the first `count` queries, for part of one block of keys.
  AMX_KERNEL void compute(size_t count, Range block) const {
    const Range queries{0, count};
    const Range keys{block.begin - first_key_, round_up(block.end - first_key_, kGroup)};
    std::fill_n(terms_.data, count * kKeyBlock, 0.0F);
    for (size_t i = 0; relative_.keys.data != nullptr && i < count; i += kGroup) {
      add_products(
          queries.piece(i, kGroup), keys, queries_.group(i), relative_.keys,
          [](size_t query, size_t) { return hn::Set(kI32, static_cast<int32_t>(query % kGroup)); });
    }
    for (size_t i = keys.begin; relative_.queries.data != nullptr && i < keys.end; i += kGroup) {
      add_products(queries, keys.piece(i, kGroup), keys_.group(i), relative_.queries,
                   [](size_t, size_t key) { return hn::Iota(kI32, key % kGroup); });
    }
  }

  // Adds some of those to the scores of a Meeting.
  AMX_KERNEL void add(Range strip, Range keys, float* scores) const {
    for (size_t query = strip.begin; query < strip.end; ++query, scores += kKeyBlock) {
      const float* terms = terms_[query] + keys.begin % kKeyBlock;
      for (size_t i = 0; i < keys.size(); i += kLanes)
        store(load(scores + i) + load(terms + i), scores + i);
    }
  }

 private:
  // The sums of a group with so many positions leave four of 16 registers free.
  static constexpr size_t kGroup = 2 * kLanes;
  static constexpr size_t kPositions = 6;
  static_assert(kPageTokens % kGroup == 0);

  // Of columns or of distances, with both ends.
  struct Span {
    int32_t least;
    int32_t most;

    size_t size() const { return most - least + 1; }
  };

  // One head of a table of positions, with a row for each distance from `least` on.
  struct PositionRows {
    const float* operator[](size_t row) const {
      return table[relative.bucket(least + static_cast<int32_t>(row))] + head * columns;
    }

    const RelativePositions& relative;
    Matrix<const float> table;
    size_t head;
    int32_t least;
    size_t rows;
    size_t columns;
  };

  struct Tokens {
    Tokens(Scratch& scratch, size_t count, size_t head_size)
        : size(head_size),
          columns(scratch.take<int32_t>(round_up(count, kGroup))),
          channels(scratch.take<float>(round_up(count, kGroup) * size)) {}

    float* group(size_t token) const { return channels + round_down(token, kGroup) * size; }

    void set(size_t token, HeadRow row, float factor) const {
      // Lanes that get no token are multiplied too, and a stale denormal would be slow.
      if (token % kGroup == 0) std::fill_n(group(token), kGroup * size, 0.0F);
      float* lane = group(token) + token % kGroup;
      for (size_t i = 0; i < size; ++i) lane[i * kGroup] = row[i] * factor;
    }

    Span span(Range tokens) const {
      const auto [least, most] =
          std::ranges::minmax(std::span(columns + tokens.begin, tokens.size()));
      return {least, most};
    }

    size_t size;
    int32_t* columns;
    float* channels;  // [group][channel][token]
  };

  int32_t column(Query query) const { return head_.job.plan.columns[query.token]; }

  Span distances(Span queries, Span keys) const {
    return {relative_.clamp(keys.least - queries.most), relative_.clamp(keys.most - queries.least)};
  }

  // `group` holds the queries or else the keys, and lane(query, key) says where in it each lies.
  void add_products(Range queries, Range keys, const float* group, Matrix<const float> positions,
                    const auto& lane) const {
    const Span needed = distances(queries_.span(queries), keys_.span(keys));
    multiply(group, positions, needed);
    const Ints least = hn::Set(kI32, needed.least);
    const Ints most = hn::Set(kI32, needed.most);
    for (size_t key = keys.begin; key < keys.end; key += kLanes) {
      const Ints columns = hn::LoadU(kI32, keys_.columns + key);
      for (size_t query = queries.begin; query < queries.end; ++query) {
        const Ints distance = columns - hn::Set(kI32, queries_.columns[query]);
        const Ints row = hn::Clamp(distance, least, most) - least;
        const Ints at = row * hn::Set(kI32, kGroup) + lane(query, key);
        float* term = terms_[query] + (first_key_ + key) % kKeyBlock;
        store(load(term) + hn::GatherIndex(kF32, products_, at), term);
      }
    }
  }

  AMX_KERNEL void multiply(const float* group, Matrix<const float> positions, Span needed) const {
    multiply_panel<kGroup / kLanes, kPositions>(
        PositionRows{relative_, positions, head_.kv_head, needed.least, needed.size(),
                     head_.size()},
        group, [out = products_](size_t row, size_t lane, Floats sums) {
          store(sums, out + row * kGroup + lane);
        });
  }

  const HeadPath& head_;
  const RelativePositions& relative_;
  size_t first_key_;
  Tokens queries_;
  Tokens keys_;
  Matrix<float> terms_;  // [query][key of the block]
  float* products_;      // [distance][token of the group]
};

}  // namespace amx::AMX_BACKEND
