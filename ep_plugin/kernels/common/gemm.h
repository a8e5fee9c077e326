// The GEMM: tasks, cache blocking and loop order, around an engine's micro-kernel.
// A sum always runs over the inputs in order, so no choice made here changes a result.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/backend.h"
#include "kernels/common/engine.h"
#include "kernels/common/int4.h"
#include "kernels/common/operand.h"

namespace amx::AMX_BACKEND {

// One finished row of a task, as an epilogue sees it.
template <class Sum>
struct GemmRow {
  size_t row;
  Range columns;
  const Sum* sums;
  RowScale row_scale;
  const float* column_scales;

  // The results from `column` on. It may read, harmlessly, up to a vector past `columns`.
  HWY_INLINE Floats operator[](size_t column) const {
    const Sum* from = sums + (column - columns.begin);
    if constexpr (std::is_same_v<Sum, float>) {
      return load(from) * load(column_scales + column);
    } else {
      const Ints sum = hn::LoadU(kI32, from) - hn::Set(kI32, row_scale.offset);
      return hn::ConvertTo(kF32, sum) * load(column_scales + column) * splat(row_scale.scale);
    }
  }
};

// What becomes of the sums. finish_row(GemmRow) is called on every piece of every row, and
// prefetch_row(row, columns) somewhat earlier, since rows lie a page or more apart.
template <class Prefetch, class Finish>
struct Epilogue {
  Prefetch prefetch_row;
  Finish finish_row;
};
template <class Prefetch, class Finish>
Epilogue(Prefetch, Finish) -> Epilogue<Prefetch, Finish>;

template <class Engine>
constexpr KernelShape kernel_shape_of() {
  constexpr size_t kInputs = Engine::Encoding::kStepInputs;
  return {Engine::kMr,
          Engine::kPlanes,
          Engine::kStripStepBytes / kInputs,
          Engine::kPanelStepBytes / kInputs,
          Engine::kStaged,
          Engine::kOverlapsEpilogue};
}

// One trip of all the tasks over some of the inputs. Unless it covers them all, the sums of every
// task wait for the next pass in `sums`.
template <class Sum>
struct Pass {
  Range inputs;
  Sum* sums = nullptr;  // [unit of columns][row][sums_stride]
};

// With room for the vector that an epilogue may read past a task's columns.
template <class Sum>
constexpr size_t sums_stride(size_t columns) {
  return spread_stride<Sum>(columns + kLanes);
}

// One thread's part in a pass.
template <GemmEngine Engine, class Epilogue>
class GemmWorker {
  using Sum = Engine::Sum;
  using Encoding = Engine::Encoding;
  static constexpr size_t kMr = Engine::kMr;
  static constexpr bool kTiles = kernel_shape_of<Engine>().uses_tiles;

  // Few enough that a task is claimed late, and enough to hide a trip to memory.
  static constexpr size_t kPrefetchStrips = 8;

 public:
  GemmWorker(const Operand<Engine>& x, const Pass<Sum>& pass, Range columns, size_t unit,
             const Blocking& blocking, size_t parts, TaskQueue& queue, const Epilogue& epilogue)
      : x_(x),
        weights_(x.weights()),
        pass_(pass),
        columns_(columns),
        unit_(unit),
        blocking_(blocking),
        parts_(parts),
        queue_(queue),
        epilogue_(epilogue),
        stride_(sums_stride<Sum>(blocking.columns)) {
    const bool weights_stay = blocking.order == LoopOrder::kWeightsStay;
    if (!is_partial())
      sums_ = scratch_.take<Sum>((weights_stay ? blocking.rows : 2 * kMr) * stride_);
    const bool expands = weights_.format == WeightFormat::kInt4;
    if (Engine::kStaged && expands)
      expanded_ = scratch_.take<std::byte>(blocking.depth * kPanelColumns);
    if (Engine::kStaged || expands) {
      staged_ = scratch_.take<std::byte>(weights_stay ? staged_bytes(blocking.depth)
                                                      : staged_bytes(weights_.depth()) *
                                                            (blocking.columns / kPanelColumns));
    }
  }

  void run(Range first_run) {
    [[maybe_unused]] const typename Engine::ThreadState state;
    for (next_ = task(first_run); next_;) {
      const Task current = *next_;
      blocking_.order == LoopOrder::kWeightsStay ? weights_stay(current)
                                                 : activations_stay(current);
      drain();
    }
  }

 private:
  struct Task {
    Range rows;
    Range columns;
  };

  // Some inputs of one panel.
  struct Piece {
    const std::byte* stored;
    size_t staged_offset;
    bool first_use;
  };

  // Rows whose sums are complete and whose epilogue has yet to run.
  struct Backlog {
    Range rows;
    Range columns;
    const Sum* sums = nullptr;
  };

  // Never on the vector back ends, whose code so has no trace of it.
  bool is_partial() const { return kTiles && pass_.sums != nullptr; }

  bool streams() const {
    return StreamsWeights<Engine> && x_.rows() <= kMr && blocking_.order == LoopOrder::kWeightsStay;
  }

  Sum* sums_in_pass(const Task& of) const {
    const size_t index = (of.columns.begin - columns_.begin) / unit_;
    return pass_.sums + (index * round_up(x_.rows(), kMr) + of.rows.begin) * stride_;
  }

  // The queue counts units of columns, along a block of rows first, so that those stay in cache.
  // Where a block has several parts, they take each unit in turn.
  std::optional<Task> task(std::optional<Range> run) const {
    if (!run) return std::nullopt;
    const size_t across = ceil_div(columns_.size(), unit_);
    size_t part = run->begin / across;
    size_t index = run->begin % across;
    if constexpr (kTiles) {
      const Range block =
          Range{0, ceil_div(x_.rows(), blocking_.rows)}.piece(round_down(part, parts_), parts_);
      const size_t in_block = run->begin - block.begin * across;
      part = block.begin + in_block % block.size();
      index = in_block / block.size();
    }
    return Task{Range{0, x_.rows()}.piece(part * blocking_.rows, blocking_.rows),
                columns_.piece(columns_.begin + index * unit_, run->size() * unit_)};
  }

  // A strip meets all the task's panels while it is in L1; they stream from L2.
  void activations_stay(const Task& current) {
    const Range depth{0, weights_.depth()};
    const size_t panels = current.columns.size() / kPanelColumns;
    const size_t strips = ceil_div(current.rows.size(), kMr);
    const size_t late_strips = std::min(strips, kPrefetchStrips);

    for (size_t strip = 0; strip < strips; ++strip) {
      if (strip == strips - late_strips) {
        next_ = task(queue_.take());
        if (next_) {
          prefetcher_ =
              WeightPrefetcher(stored(next_->columns.begin, 0), stored(next_->columns.end, 0),
                               late_strips * panels * calls(depth));
        }
      }
      const Range rows = current.rows.piece(current.rows.begin + strip * kMr, kMr);
      Sum* sums = sums_ + strip % 2 * kMr * stride_;  // The other half may be in the backlog.
      for (size_t k = 0; k < depth.end; k += blocking_.depth) {
        for (size_t panel = 0; panel < panels; ++panel) {
          const size_t column = current.columns.begin + panel * kPanelColumns;
          const Range inputs = depth.piece(k, blocking_.depth);
          // A few rows at a time: in one burst, the prefetches would wait for each other.
          if (inputs.end == depth.end) prefetch_rows(rows.share(panel, panels), current.columns);
          const size_t offset = staged_bytes(panel * depth.end + k);
          multiply(rows, inputs, {stored(column, k), offset, strip == 0},
                   sums + panel * kPanelColumns);
        }
      }
      finish({rows, current.columns, sums});
    }
  }

  // A piece of one panel meets all the task's strips while it is in L1.
  void weights_stay(const Task& current) {
    const Range depth = is_partial() ? pass_.inputs : Range{0, weights_.depth()};
    const size_t strips = ceil_div(current.rows.size(), kMr);
    prefetch(weights_.column_scales + current.columns.begin, current.columns.size());
    Sum* const task_sums = is_partial() ? sums_in_pass(current) : sums_;
    for (size_t column = current.columns.begin; column < current.columns.end;
         column += kPanelColumns) {
      for (size_t k = depth.begin; k < depth.end; k += blocking_.depth) {
        const Range inputs = depth.piece(k, blocking_.depth);
        const bool last = inputs.end == depth.end && column + kPanelColumns == current.columns.end;
        const bool completes = last && depth.end == weights_.depth();
        if (last) next_ = task(queue_.take());
        if (!last || next_) {
          const std::byte* ahead = last ? stored(next_->columns.begin, depth.begin)
                                   : inputs.end == depth.end
                                       ? stored(column + kPanelColumns, depth.begin)
                                       : stored(column, inputs.end);
          next_piece_ = ahead;
          const std::byte* end = ahead + (stored(0, blocking_.depth) - stored(0, 0));
          prefetcher_ = WeightPrefetcher(ahead, std::min(end, stored(columns_.end, 0)),
                                         strips * calls(inputs));
        }

        for (size_t strip = 0; strip < strips; ++strip) {
          const Range rows = current.rows.piece(current.rows.begin + strip * kMr, kMr);
          Sum* sums = task_sums + strip * kMr * stride_;
          Sum* panel_sums = sums + (column - current.columns.begin);
          if (completes) prefetch_rows(rows, current.columns);
          if (is_partial() && k == depth.begin && strip + 1 < strips)
            prefetch_sums(panel_sums + kMr * stride_);
          multiply(rows, inputs, {stored(column, k), 0, strip == 0}, panel_sums);
          if (completes) finish({rows, current.columns, sums});
        }
      }
    }
  }

  static size_t staged_bytes(size_t inputs) {
    return inputs / Encoding::kStepInputs * Engine::kPlanes * Engine::kPanelStepBytes;
  }

  const std::byte* stored(size_t column, size_t input) const {
    return weights_.step(column / kPanelColumns, input / weights_.step_inputs());
  }

  // How often the micro-kernel calls the prefetcher, for one strip and one panel.
  static size_t calls(Range inputs) {
    return Engine::kPrefetchesPerStep * (inputs.size() / Encoding::kStepInputs);
  }

  // An engine that stages its weights needs their int8 tiles on first use alone. For one that does
  // not, the tiles are what is staged.
  const std::byte* as_int8(Range inputs, Piece piece) const {
    std::byte* tiles = Engine::kStaged ? expanded_ : staged_ + piece.staged_offset;
    if (piece.first_use) expand_int4(piece.stored, inputs.size() / weights_.step_inputs(), tiles);
    return tiles;
  }

  AMX_KERNEL void multiply(Range rows, Range inputs, Piece piece, Sum* sums) {
    if (weights_.format == WeightFormat::kInt4 && !streams()) piece.stored = as_int8(inputs, piece);
    const Block<Sum> block{
        .strip = x_.at(rows.begin, inputs.begin),
        .rows = rows.size(),
        .stored = piece.stored,
        .staged = Engine::kStaged ? staged_ + piece.staged_offset : nullptr,
        .first_use = piece.first_use,
        .steps = inputs.size() / Encoding::kStepInputs,
        .sums = sums,
        .stride = stride_,
        .accumulate = inputs.begin > 0,
        .panel_streams = blocking_.order == LoopOrder::kActivationsStay,
        .strip_streams = kTiles && blocking_.order == LoopOrder::kWeightsStay && x_.rows() > kMr,
        .strip_plane_bytes = x_.plane_bytes()};
    if constexpr (StreamsWeights<Engine>) {
      if (streams()) return Engine::stream(block, weights_.format, next_piece_);
    }
    if constexpr (Engine::kOverlapsEpilogue) {
      Engine::micro_kernel(block, [this] {
        prefetcher_();
        if (backlog_.rows.size() > 0) finish_rows(1);
      });
    } else {
      Engine::micro_kernel(block, prefetcher_);
    }
  }

  // MR x NR of them.
  void prefetch_sums(const Sum* sums) const {
    for (size_t row = 0; row < kMr; ++row) {
      for (size_t i = 0; i < kPanelColumns; i += kTileColumns) prefetch(sums + row * stride_ + i);
    }
  }

  void prefetch_rows(Range rows, Range columns) const {
    for (size_t row = rows.begin; row < rows.end; ++row) epilogue_.prefetch_row(row, columns);
  }

  // An engine with a unit of its own leaves the vector unit idle, so its epilogue waits to run
  // between the next multiplies.
  void finish(const Backlog& complete) {
    drain();
    backlog_ = complete;
    if constexpr (!Engine::kOverlapsEpilogue) drain();
  }

  void drain() {
    if (backlog_.rows.size() > 0) finish_rows(backlog_.rows.size());
  }

  AMX_KERNEL void finish_rows(size_t count) {
    // Copies, which no store of a result can alias.
    const Backlog backlog = backlog_;
    const auto finish = epilogue_.finish_row;
    const float* column_scales = weights_.column_scales;
    for (size_t i = 0; i < count; ++i) {
      const size_t row = backlog.rows.begin + i;
      finish(GemmRow<Sum>{row, backlog.columns, backlog.sums + i * stride_, x_.scale(row),
                          column_scales});
    }
    backlog_.rows.begin += count;
    backlog_.sums += count * stride_;
  }

  const Operand<Engine>& x_;
  const PackedWeights& weights_;
  const Pass<Sum> pass_;
  const Range columns_;
  const size_t unit_;
  const Blocking blocking_;
  const size_t parts_;
  TaskQueue& queue_;
  const Epilogue& epilogue_;
  const size_t stride_;

  Scratch scratch_;
  Sum* sums_ = nullptr;
  std::byte* staged_ = nullptr;
  std::byte* expanded_ = nullptr;
  std::optional<Task> next_;
  WeightPrefetcher prefetcher_;
  const std::byte* next_piece_ = weights_.tiles;
  Backlog backlog_;
};

// Multiplies `x` by its weights, for at least `columns`. The pieces that the epilogue gets begin at
// multiples of `unit`, which is a whole number of panels.
template <GemmEngine Engine, class Epilogue>
void gemm(const Operand<Engine>& x, Range columns, size_t unit, const Context& context,
          const Epilogue& epilogue) {
  const PackedWeights& weights = x.weights();
  columns = {round_down(columns.begin, unit), round_up(columns.end, kPanelColumns)};

  // Equal blocks, so that no task is left with a sliver.
  const auto evenly = [](size_t total, size_t most, size_t multiple) {
    return round_up(ceil_div(total, ceil_div(total, round_up(most, multiple))), multiple);
  };
  constexpr KernelShape kKernel = kernel_shape_of<Engine>();
  Blocking blocking = choose_blocking(context.tuning, kKernel, context.caches, weights, x.rows());
  const auto [parts, passes] = plan_for_l2(blocking, kKernel, context.caches, weights, x.rows());
  const size_t pass_depth = round_up(ceil_div(weights.depth(), passes), weights.step_inputs());
  blocking.rows =
      round_up(ceil_div(evenly(x.rows(), blocking.rows, Engine::kMr), parts), Engine::kMr);
  blocking.columns = evenly(columns.size(), blocking.columns, unit);
  blocking.depth = evenly(pass_depth, blocking.depth, weights.step_inputs());
  if (parts > 1 || passes > 1) unit = blocking.columns;  // so that a run is one task
  const size_t across = ceil_div(columns.size(), unit);

  using Sum = Engine::Sum;
  Scratch scratch;
  Pass<Sum> pass;
  if (passes > 1) {
    pass.sums =
        scratch.take<Sum>(across * round_up(x.rows(), Engine::kMr) * sums_stride<Sum>(unit));
  }
  while (pass.inputs.end < weights.depth()) {
    pass.inputs = Range{0, weights.depth()}.piece(pass.inputs.end, pass_depth);
    TaskQueue queue(ceil_div(x.rows(), blocking.rows), across, blocking.columns / unit,
                    parts > 1 ? TaskQueue::kFront : TaskQueue::kBothEnds);
    queue.serve(context.executor, [&](Range first_run) {
      GemmWorker<Engine, Epilogue>(x, pass, columns, unit, blocking, parts, queue, epilogue)
          .run(first_run);
    });
  }
}

// Calls visit(rows) for equal slabs of rows.
template <class Visit>
void for_each_slab(size_t rows, const Visit& visit) {
  constexpr size_t kWholeStrips = 96;  // of any engine
  if (rows == 0) return;
  const size_t size = round_up(ceil_div(rows, ceil_div(rows, kSlabRows)), kWholeStrips);
  for (size_t first = 0; first < rows; first += size) visit(Range{0, rows}.piece(first, size));
}

}  // namespace amx::AMX_BACKEND
