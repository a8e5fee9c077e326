#include "kernels/blocking.h"

#include <algorithm>

#include "kernels/cpu.h"

namespace amx {
namespace {

Blocking default_blocking(const KernelShape& kernel, const WeightShape& weights, size_t rows) {
  const CacheSizes caches = cache_sizes();
  // How many lines of `length` operand elements fit in `bytes`.
  const auto fitting = [&](size_t bytes, size_t length) {
    return static_cast<size_t>(static_cast<double>(bytes) / kernel.element_bytes) / length;
  };
  const size_t depth = weights.depth();

  // Few rows are bound by the weights' trip from memory: take them in small, even pieces, so that
  // the next piece arrives while this one is in use.
  if (rows <= 48) {
    const size_t piece = kernel.stages_weights ? fitting(caches.l1 / 2, kPanelColumns) : depth;
    return {rows, 2 * kPanelColumns, piece, LoopOrder::kWeightsStay};
  }

  // At least 16 tasks, so that no thread waits long for the last one.
  const size_t columns = std::min(fitting(caches.l2 / 4, depth), weights.columns() / 16);
  // Converting weights again for a second block of rows costs more than reading rows from L3. The
  // tile unit converts nothing and outruns L3, so its rows must stay in L2.
  const size_t task_rows = kernel.stages_weights ? rows : fitting(caches.l2 * 5 / 8, depth);
  return {task_rows, round_down(std::clamp<size_t>(columns, kPanelColumns, 128), kPanelColumns),
          fitting(caches.l1 * 2 / 3, kernel.strip_rows), LoopOrder::kActivationsStay};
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
