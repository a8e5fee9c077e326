#include "kernels/blocking.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace amx {
namespace {

size_t fitting(size_t bytes, size_t each) { return std::max<size_t>(1, bytes / each); }

// Up to four panels, but 16 tasks or more, so that no thread waits long for the last one.
size_t panels_for_balance(const WeightShape& weights, size_t row_blocks) {
  return std::clamp<size_t>(weights.panels() * row_blocks / 16, 1, 4);
}

Blocking vector_blocking(const KernelShape& kernel, const Caches& caches,
                         const WeightShape& weights, size_t rows) {
  // Few rows are bound by the weights' trip from memory: take them in small, even pieces, so that
  // the next piece arrives while this one is in use.
  const size_t piece =
      kernel.stages_weights ? fitting(caches.l1.share() / 2, kernel.panel_bytes) : weights.depth();
  const size_t few_rows = kernel.stages_weights ? 96 : 48;
  // With one strip a panel is done so soon that claiming a task would show.
  if (rows <= kernel.mr) return {kSlabRows, 16 * kPanelColumns, piece, LoopOrder::kWeightsStay};
  if (rows <= few_rows) return {kSlabRows, 4 * kPanelColumns, piece, LoopOrder::kWeightsStay};

  // A second block of rows means converting the weights again. Many rows repay that, as each of two
  // threads then keeps to its own. With nothing to convert, a block is what stays in L2.
  const size_t many_rows = caches.cpus == 1 ? kSlabRows / 2 + 1 : 256;
  const size_t strips_in_l2 =
      fitting(caches.l2.share() * 3 / 8, kernel.strip_bytes * weights.depth());
  const size_t block_rows = !kernel.stages_weights ? strips_in_l2 * kernel.mr
                            : rows < many_rows     ? kSlabRows
                                                   : ceil_div(rows, 2);
  const size_t panels = panels_for_balance(weights, ceil_div(rows, block_rows));

  // A strip of several planes is too large for L1, but one plane of a panel is not.
  if (kernel.planes > 1)
    return {block_rows, panels * kPanelColumns, piece, LoopOrder::kWeightsStay};
  const size_t panels_in_l2 = fitting(caches.l2.share() / 4, kernel.panel_bytes * weights.depth());
  return {block_rows, std::min(panels, panels_in_l2) * kPanelColumns,
          fitting(caches.l1.share() * 2 / 3, kernel.strip_bytes), LoopOrder::kActivationsStay};
}

// With more CPUs than two siblings, neighbouring tasks may go to different cores.
size_t threads_together(const Caches& caches) { return caches.cpus == 2 ? caches.l2.threads : 1; }

size_t l2_for_tiles(const Caches& caches) { return caches.l2.share() * threads_together(caches); }

// Two cores that each keep to half of the rows both read all the weights, but pass no activations
// between their caches. That pays once the rows number a third of the model's width.
size_t row_owners(const Caches& caches, const WeightShape& weights, size_t rows) {
  const bool has_two_cores = caches.cpus == 2 && caches.l2.threads == 1;
  return has_two_cores && 3 * rows >= std::min(weights.inputs, weights.outputs) ? 2 : 1;
}

// How many passes keep a block of rows within half of L2, if any number does.
std::optional<size_t> passes_for(const KernelShape& kernel, const Caches& caches,
                                 const WeightShape& weights, size_t block_rows) {
  constexpr size_t kL2Ways = 16;
  const size_t budget = l2_for_tiles(caches) / 2;
  const size_t strips = ceil_div(block_rows, kernel.mr);
  const size_t strip = kernel.strip_bytes * weights.depth();
  // Strips lie end to end in a huge page, so pieces shorter than this crowd into some of L2's sets.
  const size_t shortest = std::gcd(strip, caches.l2.bytes / kL2Ways);
  if (strips * shortest > budget) return std::nullopt;
  return ceil_div(strips * strip, budget);
}

// The tile unit outruns L3. docs/amx.md has the counts behind these choices.
Blocking tile_blocking(const KernelShape& kernel, const Caches& caches, const WeightShape& weights,
                       size_t rows) {
  // Bound by the weights' trip from memory, whatever the blocking. int4 is expanded within L1.
  const size_t piece = fitting(caches.l1.share() * 2 / 3, kernel.panel_bytes);
  if (rows <= 48) {
    return {kSlabRows, 4 * kPanelColumns,
            weights.format == WeightFormat::kInt4 ? piece / 2 : weights.depth(),
            LoopOrder::kWeightsStay};
  }

  // Each block of rows reads the weights again. Each pass reads the sums, and most write them back.
  constexpr size_t kRowSumBytes = kPanelColumns * sizeof(float);
  const auto bytes_for_a_panel = [&](size_t blocks) {
    const auto passes = passes_for(kernel, caches, weights, ceil_div(rows, blocks));
    if (!passes) return SIZE_MAX;
    const size_t sums = *passes > 1 ? *passes * rows * kRowSumBytes * 3 / 2 : 0;
    return blocks * kernel.panel_bytes * weights.depth() + sums;
  };
  const size_t owners = row_owners(caches, weights, rows);
  size_t blocks = owners;
  for (size_t count = 2 * owners; count <= ceil_div(rows, kernel.mr); count += owners) {
    if (bytes_for_a_panel(count) < bytes_for_a_panel(blocks)) blocks = count;
  }
  const size_t block_rows = ceil_div(rows, blocks);
  const size_t passes = passes_for(kernel, caches, weights, block_rows).value_or(1);
  const size_t depth = ceil_div(weights.depth(), passes);

  // Beside the block, L2 holds a task's weights and the next ones, and its results. Passes add the
  // sums, and the residual that they meet.
  const size_t l2 = l2_for_tiles(caches) * 7 / 8;
  const size_t block = ceil_div(block_rows, kernel.mr) * kernel.strip_bytes * depth;
  const size_t panel =
      2 * kernel.panel_bytes * depth + (passes > 1 ? 3 : 1) * block_rows * kRowSumBytes;
  const size_t panels = std::min(panels_for_balance(weights, blocks * threads_together(caches)),
                                 fitting(l2 - std::min(l2, block), panel));
  return {block_rows, panels * kPanelColumns, piece, LoopOrder::kWeightsStay};
}

}  // namespace

GemmKey GemmKey::of(const WeightShape& weights, size_t rows) {
  const auto* tuned = std::find_if(kTunedRows.begin(), kTunedRows.end() - 1,
                                   [=](size_t count) { return rows <= count * 3 / 2; });
  return {weights.format, weights.columns(), weights.inputs, *tuned};
}

Blocking choose_blocking(const Tuning& tuning, const KernelShape& kernel, const Caches& caches,
                         const WeightShape& weights, size_t rows) {
  const auto tuned = tuning.find(GemmKey::of(weights, rows));
  // The rows of a decoding step are too few for any tuned count to stand for them.
  if (tuned != tuning.end() && rows > kTunedRows.front() / 2) return tuned->second;
  return (kernel.uses_tiles ? tile_blocking : vector_blocking)(kernel, caches, weights, rows);
}

L2Plan plan_for_l2(const Blocking& blocking, const KernelShape& kernel, const Caches& caches,
                   const WeightShape& weights, size_t rows) {
  // The vector unit does not outrun L3.
  if (!kernel.uses_tiles) return {};
  const size_t block_rows = ceil_div(rows, ceil_div(rows, round_up(blocking.rows, kernel.mr)));
  const size_t parts = block_rows >= 2 * kernel.mr ? threads_together(caches) : 1;
  if (blocking.order != LoopOrder::kWeightsStay) return {parts, 1};
  return {parts, passes_for(kernel, caches, weights, block_rows).value_or(1)};
}

}  // namespace amx
