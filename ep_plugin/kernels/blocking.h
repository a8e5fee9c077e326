// How a GEMM is cut up for the caches. No choice here changes a bit of the result.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>

#include "kernels/cpu.h"
#include "kernels/packed_weights.h"

namespace amx {

// GEMMs run on slabs of at most this many rows, so that working memory does not grow with the
// tokens. It is large enough that reading the weights again for each slab costs little.
inline constexpr size_t kSlabRows = 768;

// Which operand stays in L1 while the other streams past it.
enum class LoopOrder : uint8_t { kActivationsStay, kWeightsStay };

// Each size is rounded up to what the kernel needs, and cut to what the GEMM has.
struct Blocking {
  size_t rows = 0;     // of one block, which stays in L2
  size_t columns = 0;  // of one task
  size_t depth = 0;    // inputs that one call of the micro-kernel covers
  LoopOrder order = LoopOrder::kActivationsStay;
};

// GEMMs are tuned at these row counts; each stands for up to half as many again.
inline constexpr std::array<size_t, 4> kTunedRows = {16, 32, 128, 512};

struct GemmKey {
  WeightFormat format;
  size_t columns;
  size_t inputs;
  size_t rows;  // one of kTunedRows

  static GemmKey of(const WeightShape& weights, size_t rows);
  auto operator<=>(const GemmKey&) const = default;
};

using Tuning = std::map<GemmKey, Blocking>;

// What the default blocking needs to know of a micro-kernel.
struct KernelShape {
  size_t mr;            // the rows of a strip
  size_t planes;        // of either operand; the kernel reads one at a time
  size_t strip_bytes;   // for each input, in one plane
  size_t panel_bytes;   // the same, as the kernel reads it
  bool stages_weights;  // whether each task first converts its weights
  bool uses_tiles;
};

// The tuned blocking if there is one, or else one that follows from the cache sizes.
Blocking choose_blocking(const Tuning& tuning, const KernelShape& kernel, const Caches& caches,
                         const WeightShape& weights, size_t rows);

// How a blocking for the tiles is fitted to L2. It is never tuned.
struct L2Plan {
  // Sibling threads each take a part of a block's rows, and so read the same weights together.
  size_t parts = 1;
  // Where a block's rows would not fit, all tasks cover some of the inputs, then some more.
  // Only where the weights stay.
  size_t passes = 1;
};

L2Plan plan_for_l2(const Blocking& blocking, const KernelShape& kernel, const Caches& caches,
                   const WeightShape& weights, size_t rows);

}  // namespace amx
