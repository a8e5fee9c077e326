// The `plan` tensor, from PackTokens to Attention: a header, the four lists of a PagePlan, the
// padding if any is computed, each token's parent, and each one's column.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kv_pages.h"

namespace amx {

struct PlanTensor {
  int32_t prefix_id = 0;  // If not 0, the pages are this fixed prefix's, and not the cache's.
  int32_t to_cache = 0;   // first tokens that are the fixed prefix, which is still to be kept
  bool causal = true;
  std::span<const CachedStart> starts;
  std::span<const int32_t> block_table;
  std::span<const TokenStore> stores;
  std::span<const PageCopy> copies;
  std::span<const int32_t> parents;
  std::span<const int32_t> columns;
  // As in TokenPlan.
  size_t padding = 0;
  Matrix<const int32_t> places = {};

  size_t size() const;
  void write(int32_t* out) const;

  // Any graph can supply the tensor, so nothing in it is taken on trust.
  static PlanTensor read(std::span<const int32_t> tensor, size_t tokens);
  void check_pages(size_t count) const;

  // Where each token of padding is first found in the flattened `places`.
  std::vector<size_t> places_of_padding() const;
};

}  // namespace amx
