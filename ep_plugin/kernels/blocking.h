// How a product is cut up for the caches. No choice here changes a bit of the result.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>

#include "kernels/packed_weights.h"

namespace amx {

// Products run on slabs of at most this many rows, so that working memory does not grow with the
// tokens. It is large enough that reading the weights again for each slab costs little.
inline constexpr size_t kSlabRows = 768;

// Which operand stays in L1 while the other streams past it.
enum class LoopOrder : uint8_t { kActivationsStay, kWeightsStay };

// Each size is rounded up to what the kernel needs, and cut to what the product has.
struct Blocking {
  size_t rows = 0;     // of one task
  size_t columns = 0;  // of one task
  size_t depth = 0;    // inputs that one call of the inner kernel covers
  LoopOrder order = LoopOrder::kActivationsStay;
};

// Products are tuned at these row counts; each stands for up to half as many again.
inline constexpr std::array<size_t, 4> kTunedRows = {16, 32, 128, 512};

struct ProductKey {
  WeightFormat format;
  size_t columns;
  size_t inputs;
  size_t rows;  // one of kTunedRows

  static ProductKey of(const WeightShape& weights, size_t rows);
  auto operator<=>(const ProductKey&) const = default;
};

using Tuning = std::map<ProductKey, Blocking>;

// What the default blocking needs to know of an inner kernel.
struct KernelShape {
  size_t strip_rows;
  size_t planes;        // of either operand; the kernel reads one at a time
  size_t strip_bytes;   // for each input, in one plane
  size_t panel_bytes;   // the same, as the kernel reads it
  bool stages_weights;  // whether each task first converts its weights
};

// The tuned blocking if there is one, or else one that follows from the cache sizes.
Blocking choose_blocking(const Tuning& tuning, const KernelShape& kernel,
                         const WeightShape& weights, size_t rows);

}  // namespace amx
