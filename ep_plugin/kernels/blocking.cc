#include "kernels/blocking.h"

#include <algorithm>

#include "kernels/cpu.h"

namespace amx {
namespace {

Blocking default_blocking(const KernelShape& kernel, const WeightShape& weights, size_t rows) {
  const CacheSizes caches = cache_sizes();
  const size_t depth = weights.depth();

  // Few rows are bound by the weights' trip from memory: take them in small, even pieces, so that
  // the next piece arrives while this one is in use.
  const size_t piece = kernel.stages_weights ? caches.l1 / 2 / kernel.panel_bytes : depth;
  const size_t few_rows = kernel.stages_weights ? 96 : 48;
  if (rows <= few_rows) return {kSlabRows, 4 * kPanelColumns, piece, LoopOrder::kWeightsStay};

  // The tile unit outruns L3, so its rows must stay in L2, which two threads may share. Elsewhere a
  // second block of rows means converting the weights again; many rows repay that, as each of two
  // threads then keeps to its own.
  const size_t strips_in_l2 = std::max<size_t>(1, caches.l2 * 3 / 8 / (kernel.strip_bytes * depth));
  const size_t task_rows = !kernel.stages_weights ? strips_in_l2 * kernel.strip_rows
                           : rows < 256           ? kSlabRows
                                                  : ceil_div(rows, 2);
  // Up to four panels, but 16 tasks or more, so that no thread waits long for the last one.
  const size_t tasks = weights.panels() * ceil_div(rows, task_rows);
  const size_t panels = std::clamp<size_t>(tasks / 16, 1, 4);

  // A strip of several planes is too large for L1, but one plane of a panel is not.
  if (kernel.planes > 1) return {task_rows, panels * kPanelColumns, piece, LoopOrder::kWeightsStay};
  const size_t panels_in_l2 = std::max<size_t>(1, caches.l2 / 4 / (kernel.panel_bytes * depth));
  return {task_rows, std::min(panels, panels_in_l2) * kPanelColumns,
          caches.l1 * 2 / 3 / kernel.strip_bytes, LoopOrder::kActivationsStay};
}

}  // namespace

ProductKey ProductKey::of(const WeightShape& weights, size_t rows) {
  const auto* tuned = std::find_if(kTunedRows.begin(), kTunedRows.end() - 1,
                                   [=](size_t count) { return rows <= count * 3 / 2; });
  return {weights.format, weights.columns(), weights.inputs, *tuned};
}

Blocking choose_blocking(const Tuning& tuning, const KernelShape& kernel,
                         const WeightShape& weights, size_t rows) {
  const auto tuned = tuning.find(ProductKey::of(weights, rows));
  return tuned != tuning.end() ? tuned->second : default_blocking(kernel, weights, rows);
}

}  // namespace amx
