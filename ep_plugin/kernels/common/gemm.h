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
  GemmWorker(const Operand<Engine>& x, Range columns, const Blocking& blocking, TaskQueue& queue,
             const Epilogue& epilogue)
      : x_(x),
        weights_(x.weights()),
        columns_(columns),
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

  void run(size_t first_task) {
    [[maybe_unused]] const typename Engine::Session session;
    for (next_ = task(first_task); next_;) {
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

  // Rows whose sums are complete and whose epilogue has yet to run.
  struct Backlog {
    Range rows;
    Range columns;
    const Sum* sums = nullptr;
  };

  // Tasks go along a block of rows first, so that those rows stay in cache.
  std::optional<Task> task(std::optional<size_t> index) const {
    if (!index) return std::nullopt;
    const size_t across = ceil_div(columns_.size(), blocking_.columns);
    return Task{
        Range{0, x_.rows()}.piece(*index / across * blocking_.rows, blocking_.rows),
        columns_.piece(columns_.begin + *index % across * blocking_.columns, blocking_.columns)};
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
          look_ahead(stored(next_->columns.begin, 0), stored(next_->columns.end, 0),
                     late_strips * panels, depth);
        }
      }
      const Range rows = current.rows.piece(current.rows.begin + strip * kRows, kRows);
      Sum* sums = sums_ + strip % 2 * kRows * stride_;  // The other half may be in the backlog.
      expect(rows, current.columns);
      for (size_t k = 0; k < depth.end; k += blocking_.depth) {
        for (size_t panel = 0; panel < panels; ++panel) {
          const size_t column = current.columns.begin + panel * kPanelColumns;
          const Range inputs = depth.piece(k, blocking_.depth);
          const size_t offset = staged_bytes(panel * depth.end + k);
          multiply(rows, piece(column, inputs, offset, strip == 0), inputs,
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
          look_ahead(ahead, std::min(end, stored(columns_.end, 0)), strips, inputs);
        }

        for (size_t strip = 0; strip < strips; ++strip) {
          const Range rows = current.rows.piece(current.rows.begin + strip * kRows, kRows);
          Sum* sums = sums_ + strip * kRows * stride_;
          if (last) expect(rows, current.columns);
          multiply(rows, piece(column, inputs, 0, strip == 0), inputs,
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

  // A piece of a panel, as the engine reads it. Its first use converts it, to `offset`.
  const std::byte* piece(size_t column, Range inputs, [[maybe_unused]] size_t offset,
                         [[maybe_unused]] bool first_use) const {
    const std::byte* source = stored(column, inputs.begin);
    if constexpr (Engine::kStaged) {
      if (first_use) Engine::stage(source, inputs.size() / Encoding::kStepInputs, staged_ + offset);
      return staged_ + offset;
    } else {
      return source;
    }
  }

  // Spreads the prefetches over `blocks` calls of the inner kernel, each as deep as `inputs`.
  void look_ahead(const std::byte* begin, const std::byte* end, size_t blocks, Range inputs) {
    const size_t calls = blocks * Engine::kPasses * (inputs.size() / Encoding::kStepInputs);
    lookahead_ = Lookahead(begin, end - begin, calls);
  }

  AMX_KERNEL void multiply(Range rows, const std::byte* panel, Range inputs, Sum* sums) {
    const Block<Sum> block{x_.at(rows.begin, inputs.begin),
                           rows.size(),
                           panel,
                           inputs.size() / Encoding::kStepInputs,
                           sums,
                           stride_,
                           inputs.begin > 0,
                           blocking_.order == LoopOrder::kActivationsStay,
                           x_.plane_bytes()};
    if constexpr (Engine::kRunsBesideVectors) {
      Engine::multiply(block, [this] {
        lookahead_();
        if (backlog_.rows.size() > 0) finish_row();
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
    while (backlog_.rows.size() > 0) finish_row();
  }

  AMX_KERNEL void finish_row() {
    const size_t row = backlog_.rows.begin++;
    epilogue_.finish(ProductRow<Sum>{row, backlog_.columns, backlog_.sums, x_.scale(row),
                                     weights_.column_scales});
    backlog_.sums += stride_;
  }

  const Operand<Engine>& x_;
  const PackedWeights& weights_;
  const Range columns_;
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

  TaskQueue queue(ceil_div(x.rows(), blocking.rows) * ceil_div(columns.size(), blocking.columns));
  queue.serve(context.executor, [&](size_t first_task) {
    GemmWorker<Engine, Epilogue>(x, columns, blocking, queue, epilogue).run(first_task);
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
