// The GEMM: tasks, cache blocking and loop order, around an engine's micro-kernel.
// A sum always runs over the inputs in order, so no choice made here changes a result.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/backend.h"
#include "kernels/common/engine.h"
#include "kernels/common/int4.h"
#include "kernels/common/operand.h"
#include "kernels/common/strip_encoder.h"

namespace amx::AMX_BACKEND {

template <class Engine>
constexpr KernelShape kernel_shape_of() {
  constexpr size_t kInputs = Engine::Encoding::kStepInputs;
  return {Engine::kMr,
          Engine::kPlanes,
          Engine::kStripStepBytes / kInputs,
          Engine::kPanelStepBytes / kInputs,
          Engine::kStaged,
          Engine::kUsesTiles};
}

// One trip of all the tasks over some of the inputs. Unless it covers them all, the sums of every
// task wait for the next pass in `sums`.
template <class Sum>
struct Pass {
  Range inputs;
  Sum* sums = nullptr;  // [unit of columns][row][sums_stride]
};

// One panel's sums lie end to end. Wider rows are spread over the cache's sets.
template <class Sum>
constexpr size_t sums_stride(size_t columns) {
  return columns == kPanelColumns ? columns : spread_stride<Sum>(columns);
}

// One thread's part in a pass.
template <GemmEngine Engine>
class GemmWorker {
  using Sum = Engine::Sum;
  using Encoding = Engine::Encoding;
  static constexpr size_t kMr = Engine::kMr;
  static constexpr bool kTiles = Engine::kUsesTiles;

  // Few enough that a task is claimed late, and enough to hide a trip to memory.
  static constexpr size_t kPrefetchStrips = 8;

 public:
  GemmWorker(const Operand& x, const Pass<Sum>& pass, Range columns, size_t unit, size_t share,
             const Blocking& blocking, size_t parts, TaskQueue& queue, const Epilogue& epilogue)
      : x_(x),
        weights_(x.weights()),
        pass_(pass),
        columns_(columns),
        unit_(unit),
        share_(share),
        blocking_(blocking),
        parts_(parts),
        queue_(queue),
        epilogue_(epilogue),
        stride_(
            sums_stride<Sum>(blocking.order == LoopOrder::kWeightsStay ? unit : blocking.columns)) {
    const bool weights_stay = blocking.order == LoopOrder::kWeightsStay;
    // Unless a strip's sums are done at one go, all the task's strips need room for theirs.
    const bool waits = weights_stay && (unit > kPanelColumns || blocking.depth < weights_.depth());
    sums_apart_ = waits ? kMr * stride_ : 0;
    if (!is_partial()) sums_ = scratch_.take<Sum>((waits ? blocking.rows : kMr) * stride_ + kLanes);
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
    }
    if constexpr (kTiles) overlap_.flush();
    finish_backlog();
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

  // Never on the vector back ends, whose code so has no trace of it.
  bool is_partial() const { return kTiles && pass_.sums != nullptr; }

  bool streams() const {
    return StreamsWeights<Engine> && x_.rows() <= kMr && blocking_.order == LoopOrder::kWeightsStay;
  }

  // Those of a task's strip.
  Sum* sums_of(size_t strip, Range rows, Range columns) const {
    if (!is_partial()) return sums_ + strip * sums_apart_;
    const size_t index = (columns.begin - columns_.begin) / unit_;
    return pass_.sums + (index * round_up(x_.rows(), kMr) + rows.begin) * stride_;
  }

  // The queue counts shares of columns, along a block of rows first, so that those stay in cache.
  // Where a block has several parts, they take each unit in turn.
  std::optional<Task> task(std::optional<Range> run) const {
    if (!run) return std::nullopt;
    const size_t across = ceil_div(columns_.size(), share_);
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
                columns_.piece(columns_.begin + index * share_, run->size() * share_)};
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
          overlap_.prefetcher = {stored(next_->columns.begin, 0), stored(next_->columns.end, 0),
                                 late_strips * panels * calls(depth)};
        }
      }
      const Range rows = current.rows.piece(current.rows.begin + strip * kMr, kMr);
      Sum* sums = sums_of(strip, rows, current.columns);
      for (size_t k = 0; k < depth.end; k += blocking_.depth) {
        for (size_t panel = 0; panel < panels; ++panel) {
          const size_t column = current.columns.begin + panel * kPanelColumns;
          const Range inputs = depth.piece(k, blocking_.depth);
          const size_t offset = staged_bytes(panel * depth.end + k);
          multiply(rows, inputs, {stored(column, k), offset, strip == 0},
                   sums + panel * kPanelColumns);
        }
      }
      finish(current, rows, current.columns, sums);
    }
  }

  // A piece of one panel meets all the task's strips while it is in L1.
  void weights_stay(const Task& current) {
    const Range depth = is_partial() ? pass_.inputs : Range{0, weights_.depth()};
    const size_t strips = ceil_div(current.rows.size(), kMr);
    prefetch(weights_.column_scales + current.columns.begin, current.columns.size());
    for (size_t column = current.columns.begin; column < current.columns.end;
         column += kPanelColumns) {
      const Range unit = current.columns.piece(column - (column - columns_.begin) % unit_, unit_);
      const bool ends_unit = column + kPanelColumns == unit.end;
      for (size_t k = depth.begin; k < depth.end; k += blocking_.depth) {
        const Range inputs = depth.piece(k, blocking_.depth);
        const bool completes = ends_unit && inputs.end == weights_.depth();
        prefetch_after(current, column, inputs, depth, strips);
        for (size_t strip = 0; strip < strips; ++strip) {
          const Range rows = current.rows.piece(current.rows.begin + strip * kMr, kMr);
          Sum* sums = sums_of(strip, rows, unit);
          Sum* panel_sums = sums + (column - unit.begin);
          if (is_partial() && k == depth.begin && strip + 1 < strips)
            prefetch_sums(panel_sums + kMr * stride_);
          multiply(rows, inputs, {stored(column, k), 0, strip == 0}, panel_sums);
          if (completes) finish(current, rows, unit, sums);
        }
      }
    }
  }

  // Aims the prefetcher at the piece that follows this one. The last piece claims the next task.
  void prefetch_after(const Task& current, size_t column, Range inputs, Range depth,
                      size_t strips) {
    const bool last = inputs.end == depth.end && column + kPanelColumns == current.columns.end;
    if (last) next_ = task(queue_.take());
    if (last && !next_) return;
    next_piece_ = last                      ? stored(next_->columns.begin, depth.begin)
                  : inputs.end == depth.end ? stored(column + kPanelColumns, depth.begin)
                                            : stored(column, inputs.end);
    const std::byte* end = next_piece_ + (stored(0, blocking_.depth) - stored(0, 0));
    overlap_.prefetcher = {next_piece_, std::min(end, stored(columns_.end, 0)),
                           strips * calls(inputs)};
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
  const std::byte* as_int8(Range inputs, Piece piece) {
    std::byte* tiles = Engine::kStaged ? expanded_ : staged_ + piece.staged_offset;
    const size_t steps = piece.first_use ? inputs.size() / weights_.step_inputs() : 0;
    for (size_t step = 0; step < steps; ++step) {
      expand_int4(piece.stored + step * kInt4StepBytes, 1, tiles + step * kStepBytes);
      // With one strip this takes longer than the multiplies, and memory must not wait for it.
      if (x_.rows() <= kMr) overlap_.prefetcher();
    }
    return tiles;
  }

  AMX_KERNEL void multiply(Range rows, Range inputs, Piece piece, Sum* sums) {
    if (weights_.format == WeightFormat::kInt4 && !streams()) piece.stored = as_int8(inputs, piece);
    const Block<Sum> block{
        .strip = x_.strip(rows.begin / kMr) +
                 inputs.begin / Encoding::kStepInputs * Engine::kStripStepBytes,
        .rows = rows.size(),
        .stored = piece.stored,
        .staged = Engine::kStaged ? staged_ + piece.staged_offset : nullptr,
        .first_use = piece.first_use,
        .steps = inputs.size() / Encoding::kStepInputs,
        .sums = sums,
        .stride = stride_,
        .accumulate = inputs.begin > 0,
        .strip_plane_bytes = weights_.depth() / Encoding::kStepInputs * Engine::kStripStepBytes};
    if constexpr (StreamsWeights<Engine>) {
      if (streams()) return Engine::stream(block, weights_.format, next_piece_);
    }
    if constexpr (kTiles) {
      overlap_.multiply(block, backlog_.rows.size() * backlog_.columns.size(),
                        [&] { finish_backlog(); });
    } else {
      Engine::micro_kernel(block, overlap_.prefetcher);
    }
  }

  // MR x NR of them.
  void prefetch_sums(const Sum* sums) const {
    for (size_t row = 0; row < kMr; ++row) {
      for (size_t i = 0; i < kPanelColumns; i += kTileColumns) prefetch(sums + row * stride_ + i);
    }
  }

  // The tiles leave the vector unit idle, so there an epilogue waits for the next block. It is done
  // before that block's sums leave the tiles, which may thus take the place of these.
  void finish(const Task& current, Range rows, Range columns, Sum* sums) {
    const bool is_last = rows.end == current.rows.end;
    backlog_.rows_ahead = is_last ? current.rows.begin - rows.begin : kMr;
    backlog_.columns_ahead = is_last ? columns.size() : 0;
    backlog_.rows = rows;
    backlog_.columns = columns;
    backlog_.data = sums;
    if constexpr (!kTiles) finish_backlog();
  }

  void finish_backlog() {
    if (backlog_.rows.size() > 0) epilogue_.finish(backlog_, overlap_);
    backlog_.rows = {};
  }

  const Operand& x_;
  const PackedWeights& weights_;
  const Pass<Sum> pass_;
  const Range columns_;
  const size_t unit_;
  const size_t share_;
  const Blocking blocking_;
  const size_t parts_;
  TaskQueue& queue_;
  const Epilogue& epilogue_;
  const size_t stride_;

  Scratch scratch_;
  Sum* sums_ = nullptr;
  size_t sums_apart_;  // from strip to strip
  std::byte* staged_ = nullptr;
  std::byte* expanded_ = nullptr;
  std::optional<Task> next_;
  Overlap<Sum> overlap_;
  const std::byte* next_piece_ = weights_.tiles;
  // Sums whose epilogue has yet to run.
  Sums<Sum> backlog_{{}, {}, nullptr, stride_, x_.scales(), weights_.column_scales};
};

template <GemmEngine Engine>
class GemmOf final : public Gemm {
 public:
  KernelShape shape() const override { return kernel_shape_of<Engine>(); }

  bool takes_bf16_tiles() const override { return kTakesBf16Tiles<Engine>; }

  void encode(const Input& input, const Operand& x, const Executor& executor) const override {
    constexpr size_t kRunRows = 64;
    share_out(executor, ceil_div(x.rows(), Engine::kMr), kRunRows / Engine::kMr,
              [&](Range strips) { encode_strips<Engine>(input, x, strips); });
  }

  void multiply(const Operand& x, Range columns, size_t unit, const Context& context,
                const Epilogue& epilogue) const override {
    const PackedWeights& weights = x.weights();
    columns = {round_down(columns.begin, unit), round_up(columns.end, kPanelColumns)};

    // Equal blocks, so that no task is left with a sliver.
    const auto evenly = [](size_t total, size_t most, size_t multiple) {
      return round_up(ceil_div(total, ceil_div(total, round_up(most, multiple))), multiple);
    };
    Blocking blocking = choose_blocking(context.tuning, shape(), context.caches, weights, x.rows());
    const auto [parts, passes] = plan_for_l2(blocking, shape(), context.caches, weights, x.rows());
    const size_t pass_depth = round_up(ceil_div(weights.depth(), passes), weights.step_inputs());
    blocking.rows =
        round_up(ceil_div(evenly(x.rows(), blocking.rows, Engine::kMr), parts), Engine::kMr);
    blocking.columns = evenly(columns.size(), blocking.columns, unit);
    blocking.depth = evenly(pass_depth, blocking.depth, weights.step_inputs());
    // The columns that the queue counts as one. Where tasks must keep their order, a run is one
    // task.
    const size_t share = parts > 1 || passes > 1 ? blocking.columns : unit;

    using Sum = Engine::Sum;
    Scratch scratch;
    Pass<Sum> pass;
    if (passes > 1) {
      pass.sums = scratch.take<Sum>(ceil_div(columns.size(), unit) *
                                        round_up(x.rows(), Engine::kMr) * sums_stride<Sum>(unit) +
                                    kLanes);
    }
    while (pass.inputs.end < weights.depth()) {
      pass.inputs = Range{0, weights.depth()}.piece(pass.inputs.end, pass_depth);
      TaskQueue queue(ceil_div(x.rows(), blocking.rows), ceil_div(columns.size(), share),
                      blocking.columns / share,
                      parts > 1 ? TaskQueue::kFront : TaskQueue::kBothEnds);
      queue.serve(context.executor, [&, parts = parts](Range first_run) {
        GemmWorker<Engine>(x, pass, columns, unit, share, blocking, parts, queue, epilogue)
            .run(first_run);
      });
    }
  }
};

}  // namespace amx::AMX_BACKEND
