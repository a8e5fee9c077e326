// Puts a back end together from an engine for each weight format and attention's products.
#pragma once

#include "kernels/backend.h"
#include "kernels/common/attention.h"
#include "kernels/common/gated_mlp.h"
#include "kernels/common/linear.h"
#include "kernels/common/qkv.h"

namespace amx::AMX_BACKEND {

// Two engines with the same results: one for up to kFewRows rows, and one for more.
template <class Few, size_t kFewRows, class Many>
struct ByRows {
  template <class Visit>
  static void choose(size_t rows, Pipes /*pipes*/, const Visit& visit) {
    rows <= kFewRows ? visit(Few()) : visit(Many());
  }
};

// Two engines with the same results, for the two kinds of core.
template <class Shared, class SpareAdders>
struct ByPipes {
  template <class Visit>
  static void choose(size_t /*rows*/, Pipes pipes, const Visit& visit) {
    pipes == Pipes::kShared ? visit(Shared()) : visit(SpareAdders());
  }
};

template <class Engine>
using Always = ByRows<Engine, 0, Engine>;

template <class Bf16Engines, class Int8Engines, class AttentionProducts>
class BackendOf final : public Backend {
 public:
  void run(const LinearJob& job, const Context& context) const override {
    with_engine(job.weights.format, job.x.rows, context.pipes,
                [&]<class Engine>(Engine) { linear<Engine>(job, context); });
  }

  void run(const QkvJob& job, const Context& context) const override {
    with_engine(job.weights.format, job.x.rows, context.pipes,
                [&]<class Engine>(Engine) { qkv<Engine>(job, context); });
  }

  void run(const GatedMlpJob& job, const Context& context) const override {
    with_engine(job.down.format, job.x.rows, context.pipes,
                [&]<class Engine>(Engine) { gated_mlp<Engine>(job, context); });
  }

  void run(const AttentionJob& job, const Context& context) const override {
    attention<AttentionProducts>(job, context);
  }

  void run(const RmsNormJob& job, const Context& context) const override {
    for_each_row(job.x.rows, context,
                 [&](size_t row) { rms_norm(job.x[row], job.x.columns, job.norm, job.out[row]); });
  }

  void run(const HeadJob& job, const Context& context) const override {
    for_each_row(job.x.rows, context, [&](size_t row) {
      for (size_t label = 0; label < job.weights.rows; ++label) {
        job.out[row][label] = dot(job.x[row], job.weights[label], job.x.columns) +
                              (job.bias != nullptr ? job.bias[label] : 0);
      }
    });
  }

  KernelShape kernel_shape(WeightFormat format, size_t rows) const override {
    KernelShape shape{};
    with_engine(format, rows, vector_pipes(),
                [&]<class Engine>(Engine) { shape = kernel_shape_of<Engine>(); });
    return shape;
  }

 private:
  template <class Visit>
  static void with_engine(WeightFormat format, size_t rows, Pipes pipes, const Visit& visit) {
    format == WeightFormat::kInt8 ? Int8Engines::choose(rows, pipes, visit)
                                  : Bf16Engines::choose(rows, pipes, visit);
  }

  template <class Visit>
  static void for_each_row(size_t rows, const Context& context, const Visit& visit) {
    constexpr size_t kTaskRows = 32;
    context.executor.for_each(ceil_div(rows, kTaskRows), [&](size_t task) {
      const Range part = Range{0, rows}.piece(task * kTaskRows, kTaskRows);
      for (size_t row = part.begin; row < part.end; ++row) visit(row);
    });
  }
};

}  // namespace amx::AMX_BACKEND
