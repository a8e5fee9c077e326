// A GEMM with bias, activation and residual.
#pragma once

#include "kernels/common/activations.h"
#include "kernels/common/operand.h"
#include "kernels/common/row_wise.h"

namespace amx::AMX_BACKEND {

// Where a GEMM's results go: out = norm(results) + residual. That may be `out` itself, or absent.
struct Output {
  Rows<float> out;
  Rows<const float> residual = {};
  Norm norm = {};

  Output part(Range rows) const { return {out.part(rows), residual.part(rows), norm}; }
};

class LinearEpilogue final : public EpilogueOf<LinearEpilogue> {
 public:
  LinearEpilogue(const LinearSpec& linear, Rows<const float> residual, Rows<float> out)
      : linear_(linear), residual_(residual), out_(out) {}

  template <class Sum>
  void finish_block(const Sums<Sum>& sums, Overlap<Sum>& overlap) const {
    const size_t size = std::min(sums.columns.end, out_.matrix.columns) - sums.columns.begin;
    if (linear_.activation == Activation::kNone) {
      return with_usual<kPanelColumns>(
          size, [&](auto usual) { finish_with(sums, overlap, usual, [](Floats y) { return y; }); });
    }
    function_.apply<false>(
        [&](const auto& activate) { finish_with(sums, overlap, size, activate); });
  }

 private:
  template <class Sum>
  void finish_with(const Sums<Sum>& sums, Overlap<Sum>& overlap, size_t size,
                   const auto& activate) const {
    // Copies, which no store of a result can alias.
    const Rows<const float> residuals = residual_;
    const Rows<float> outs = out_;
    const bool is_in_place =
        residuals.matrix.data == outs.matrix.data && residuals.picked == outs.picked;
    const size_t first = sums.columns.begin;
    const float* bias = linear_.bias != nullptr ? linear_.bias + first : nullptr;
    for (size_t row = sums.rows.begin; row < sums.rows.end; ++row) {
      const auto results = sums[row];
      const size_t later = std::min(row + sums.rows_ahead, outs.count - 1);
      float* out = outs[row] + first;
      const float* later_out = outs[later] + first + sums.columns_ahead;
      const auto finish = [&](const auto& plus_residual) {
        for_each_slot(size, [&](auto at) {
          prefetch_to_write(later_out + at.index);
          const Floats y =
              bias != nullptr ? results.plus(at.index, at.load(bias)) : results[at.index];
          at.store(plus_residual(at, activate(y)), out);
        });
      };
      if (!residuals.is_given()) {
        finish([](auto /*at*/, Floats y) { return y; });
      } else if (is_in_place) {
        finish([=](auto at, Floats y) { return y + at.load(out); });
      } else {
        finish([residual = residuals[row] + first,
                ahead = residuals[later] + first + sums.columns_ahead](auto at, Floats y) {
          prefetch(ahead + at.index);
          return y + at.load(residual);
        });
      }
      overlap.advance(size);
    }
  }

  const LinearSpec& linear_;
  ActivationFunction function_{linear_.activation};
  Rows<const float> residual_;
  Rows<float> out_;
};

inline Matrix<float> take_matrix(Scratch& scratch, size_t rows, size_t columns) {
  const size_t stride = spread_stride<float>(columns);
  return {scratch.take<float>(rows * stride), rows, columns, stride};
}

inline void project(const Operand& x, const LinearSpec& linear, const Output& output,
                    const Context& context) {
  const Range columns{0, linear.weights.outputs};
  if (!output.norm.is_given()) {
    return x.multiply(columns, kPanelColumns, context,
                      LinearEpilogue(linear, output.residual, output.out));
  }
  Scratch scratch;
  const Rows<float> results{take_matrix(scratch, x.rows(), columns.end)};
  x.multiply(columns, kPanelColumns, context, LinearEpilogue(linear, {}, results));
  norm_rows(results, output.norm, output.residual, output.out, context);
}

inline void linear(const Input& input, const LinearSpec& linear, const Output& output,
                   const Kernels& kernels) {
  for_each_slab(input.x.count, [&](Range slab) {
    Scratch scratch;
    const Operand x = kernels.operand(scratch, slab.size(), linear.weights);
    x.fill(input.part(slab), kernels);
    project(x, linear, output.part(slab), kernels);
  });
}

}  // namespace amx::AMX_BACKEND
