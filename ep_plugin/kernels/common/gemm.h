// The matrix product: tasks, cache blocking and loop order, around an engine's inner kernel.
// A sum always runs over the inputs in order, so no choice made here changes a result.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/backend.h"
#include "kernels/common/engine.h"
#include "kernels/common/operand.h"

namespace amx::AMX_BACKEND {

// One finished row of a task, as an epilogue sees it.
template <class Sum>
struct ProductRow {
  size_t row;
  Range columns;
  const Sum* sums;
  RowScale row_scale;
  const float* column_scales;

  // The products from `column` on. It may read, harmlessly, up to a vector past `columns`.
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

// What becomes of the product. finish(ProductRow) is called on every piece of every row, and
// expect(row, columns) somewhat earlier, to prefetch: rows lie a page or more apart.
template <class Expect, class Finish>
struct Epilogue {
  Expect expect;
  Finish finish;
};
template <class Expect, class Finish>
Epilogue(Expect, Finish) -> Epilogue<Expect, Finish>;

template <class Engine>
constexpr KernelShape kernel_shape_of() {
  constexpr size_t kInputs = Engine::Encoding::kStepInputs;
  return {Engine::kRows, Engine::kPlanes, Engine::kStripStepBytes / kInputs,
          Engine::kPanelStepBytes / kInputs, Engine::kStaged};
}

// One thread's part in a product.
template <class Engine, class Epilogue>
class GemmWorker {
  using Sum = Engine::Sum;
  using Encoding = Engine::Encoding;
  static constexpr size_t kRows = Engine::kRows;

  // Few enough that a task is claimed late, and enough to hide a trip to memory.
  static constexpr size_t kLookaheadStrips = 8;

 public:
  GemmWorker(const Operand<Engine>& x, Range columns, size_t unit, const Blocking& blocking,
             TaskQueue& queue, const Epilogue& epilogue)
      : x_(x),
        weights_(x.weights()),
        columns_(columns),
        unit_(unit),
        blocking_(blocking),
        queue_(queue),
        epilogue_(epilogue),
        stride_(spread_stride<Sum>(blocking.columns + kLanes)) {
    const bool weights_stay = blocking.order == LoopOrder::kWeightsStay;
    sums_ = scratch_.take<Sum>((weights_stay ? blocking.rows : 2 * kRows) * stride_);
    if constexpr (Engine::kStaged) {
      staged_ = scratch_.take<std::byte>(weights_stay ? staged_bytes(blocking.depth)
                                                      : staged_bytes(weights_.depth()) *
                                                            (blocking.columns / kPanelColumns));
    }
  }

  void run(Range first_run) {
    [[maybe_unused]] const typename Engine::Session session;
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

  // The queue counts units of columns, along a block of rows first, so that those stay in cache.
  std::optional<Task> task(std::optional<Range> run) const {
    if (!run) return std::nullopt;
    const size_t across = ceil_div(columns_.size(), unit_);
    return Task{Range{0, x_.rows()}.piece(run->begin / across * blocking_.rows, blocking_.rows),
                columns_.piece(columns_.begin + run->begin % across * unit_, run->size() * unit_)};
  }

  // A strip meets all the task's panels while it is in L1; they stream from L2.
  void activations_stay(const Task& current) {
    const Range depth{0, weights_.depth()};
    const size_t panels = current.columns.size() / kPanelColumns;
    const size_t strips = ceil_div(current.rows.size(), kRows);
    const size_t late_strips = std::min(strips, kLookaheadStrips);

    for (size_t strip = 0; strip < strips; ++strip) {
      if (strip == strips - late_strips) {
        next_ = task(queue_.take());
        if (next_) {
          lookahead_ = Lookahead(stored(next_->columns.begin, 0), stored(next_->columns.end, 0),
                                 late_strips * panels * calls(depth));
        }
      }
      const Range rows = current.rows.piece(current.rows.begin + strip * kRows, kRows);
      Sum* sums = sums_ + strip % 2 * kRows * stride_;  // The other half may be in the backlog.
      for (size_t k = 0; k < depth.end; k += blocking_.depth) {
        for (size_t panel = 0; panel < panels; ++panel) {
          const size_t column = current.columns.begin + panel * kPanelColumns;
          const Range inputs = depth.piece(k, blocking_.depth);
          // A few rows at a time: in one burst, the prefetches would wait for each other.
          if (inputs.end == depth.end) expect(rows.share(panel, panels), current.columns);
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
    const Range depth{0, weights_.depth()};
    const size_t strips = ceil_div(current.rows.size(), kRows);
    for (size_t column = current.columns.begin; column < current.columns.end;
         column += kPanelColumns) {
      for (size_t k = 0; k < depth.end; k += blocking_.depth) {
        const Range inputs = depth.piece(k, blocking_.depth);
        const bool last = inputs.end == depth.end && column + kPanelColumns == current.columns.end;
        if (last) next_ = task(queue_.take());
        if (!last || next_) {
          const std::byte* ahead =
              last ? stored(next_->columns.begin, 0) : stored(column, inputs.end);
          const std::byte* end = ahead + (stored(0, blocking_.depth) - stored(0, 0));
          lookahead_ =
              Lookahead(ahead, std::min(end, stored(columns_.end, 0)), strips * calls(inputs));
        }

        for (size_t strip = 0; strip < strips; ++strip) {
          const Range rows = current.rows.piece(current.rows.begin + strip * kRows, kRows);
          Sum* sums = sums_ + strip * kRows * stride_;
          if (last) expect(rows, current.columns);
          multiply(rows, inputs, {stored(column, k), 0, strip == 0},
                   sums + (column - current.columns.begin));
          if (last) finish({rows, current.columns, sums});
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

  // How often the engine calls its sideline, for one strip and one panel.
  static size_t calls(Range inputs) {
    return Engine::kPauses * (inputs.size() / Encoding::kStepInputs);
  }

  AMX_KERNEL void multiply(Range rows, Range inputs, Piece piece, Sum* sums) {
    const Block<Sum> block{.strip = x_.at(rows.begin, inputs.begin),
                           .rows = rows.size(),
                           .stored = piece.stored,
                           .staged = Engine::kStaged ? staged_ + piece.staged_offset : nullptr,
                           .first_use = piece.first_use,
                           .steps = inputs.size() / Encoding::kStepInputs,
                           .sums = sums,
                           .stride = stride_,
                           .accumulate = inputs.begin > 0,
                           .panel_streams = blocking_.order == LoopOrder::kActivationsStay,
                           .strip_plane_bytes = x_.plane_bytes()};
    if constexpr (Engine::kRunsBesideVectors) {
      Engine::multiply(block, [this] {
        lookahead_();
        if (backlog_.rows.size() > 0) finish_rows(1);
      });
    } else {
      Engine::multiply(block, lookahead_);
    }
  }

  void expect(Range rows, Range columns) const {
    for (size_t row = rows.begin; row < rows.end; ++row) epilogue_.expect(row, columns);
  }

  // An engine with a unit of its own leaves the vector unit idle, so its epilogue waits to run
  // between the next multiplies.
  void finish(const Backlog& complete) {
    drain();
    backlog_ = complete;
    if constexpr (!Engine::kRunsBesideVectors) drain();
  }

  void drain() {
    if (backlog_.rows.size() > 0) finish_rows(backlog_.rows.size());
  }

  AMX_KERNEL void finish_rows(size_t count) {
    // Copies, which no store of a result can alias.
    const Backlog backlog = backlog_;
    const auto finish = epilogue_.finish;
    const float* column_scales = weights_.column_scales;
    for (size_t i = 0; i < count; ++i) {
      const size_t row = backlog.rows.begin + i;
      finish(ProductRow<Sum>{row, backlog.columns, backlog.sums + i * stride_, x_.scale(row),
                             column_scales});
    }
    backlog_.rows.begin += count;
    backlog_.sums += count * stride_;
  }

  const Operand<Engine>& x_;
  const PackedWeights& weights_;
  const Range columns_;
  const size_t unit_;
  const Blocking blocking_;
  TaskQueue& queue_;
  const Epilogue& epilogue_;
  const size_t stride_;

  Scratch scratch_;
  Sum* sums_ = nullptr;
  std::byte* staged_ = nullptr;
  std::optional<Task> next_;
  Lookahead lookahead_;
  Backlog backlog_;
};

// Multiplies `x` by its weights, for at least `columns`. The pieces that the epilogue gets begin at
// multiples of `unit`, which is a whole number of panels.
template <class Engine, class Epilogue>
void gemm(const Operand<Engine>& x, Range columns, size_t unit, const Context& context,
          const Epilogue& epilogue) {
  const PackedWeights& weights = x.weights();
  columns = {round_down(columns.begin, unit), round_up(columns.end, kPanelColumns)};

  // Equal blocks, so that no task is left with a sliver.
  const auto evenly = [](size_t total, size_t most, size_t multiple) {
    return round_up(ceil_div(total, ceil_div(total, round_up(most, multiple))), multiple);
  };
  Blocking blocking = choose_blocking(context.tuning, kernel_shape_of<Engine>(), weights, x.rows());
  blocking.rows = evenly(x.rows(), blocking.rows, Engine::kRows);
  blocking.columns = evenly(columns.size(), blocking.columns, unit);
  blocking.depth = evenly(weights.depth(), blocking.depth, weights.step_inputs());

  TaskQueue queue(ceil_div(x.rows(), blocking.rows), ceil_div(columns.size(), unit),
                  blocking.columns / unit);
  queue.serve(context.executor, [&](Range first_run) {
    GemmWorker<Engine, Epilogue>(x, columns, unit, blocking, queue, epilogue).run(first_run);
  });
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
