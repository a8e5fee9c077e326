// Puts a back end together from an engine for each weight format and attention's products.
#pragma once

#include "kernels/backend.h"
#include "kernels/common/attention.h"
#include "kernels/common/gated_mlp.h"
#include "kernels/common/linear.h"
#include "kernels/common/qkv.h"

namespace amx::AMX_BACKEND {

template <class Bf16Engine, class Int8Engine, class AttentionProducts>
class BackendOf final : public Backend {
 public:
  void run(const LinearJob& job, const Context& context) const override {
    (is_int8(job.weights) ? linear<Int8Engine> : linear<Bf16Engine>)(job, context);
  }

  void run(const QkvJob& job, const Context& context) const override {
    (is_int8(job.weights) ? qkv<Int8Engine> : qkv<Bf16Engine>)(job, context);
  }

  void run(const GatedMlpJob& job, const Context& context) const override {
    (is_int8(job.down) ? gated_mlp<Int8Engine> : gated_mlp<Bf16Engine>)(job, context);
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

  KernelShape kernel_shape(WeightFormat format) const override {
    return format == WeightFormat::kInt8 ? kernel_shape_of<Int8Engine>()
                                         : kernel_shape_of<Bf16Engine>();
  }

 private:
  static bool is_int8(const PackedWeights& weights) {
    return weights.format == WeightFormat::kInt8;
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
