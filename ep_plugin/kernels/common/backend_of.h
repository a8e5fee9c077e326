// Puts a back end together from an engine for each weight format and a scheme for attention.
#pragma once

#include "kernels/backend.h"
#include "kernels/common/attention.h"
#include "kernels/common/linear.h"
#include "kernels/common/mlp.h"
#include "kernels/common/qkv.h"
#include "kernels/common/row_wise.h"

namespace amx::AMX_BACKEND {

// Two engines with the same results: one for up to kFewRows rows, and one for more.
template <GemmEngine Few, size_t kFewRows, GemmEngine Many>
struct ByRows {
  template <class Visit>
  static void choose(size_t rows, Pipes /*pipes*/, const Visit& visit) {
    rows <= kFewRows ? visit(Few()) : visit(Many());
  }
};

// Two engines with the same results, for the two kinds of core. One strip waits for memory on
// either.
template <GemmEngine Shared, GemmEngine SpareAdders>
struct ByPipes {
  template <class Visit>
  static void choose(size_t rows, Pipes pipes, const Visit& visit) {
    pipes == Pipes::kShared || rows <= Shared::kMr ? visit(Shared()) : visit(SpareAdders());
  }
};

template <class Engine>
using Always = ByRows<Engine, 0, Engine>;

// The engines for int8 also take int4, which the GEMM expands for them.
template <class Bf16Engines, class Int8Engines, class Attention>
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

  void run(const MlpJob& job, const Context& context) const override {
    with_engine(job.down.format, job.x.rows, context.pipes,
                [&]<class Engine>(Engine) { mlp<Engine>(job, context); });
  }

  void run(const AttentionJob& job, const Context& context) const override {
    attention<Attention>(job, context);
  }

  void run(const RmsNormJob& job, const Context& context) const override { rms_norm(job, context); }

  void run(const LayerNormJob& job, const Context& context) const override {
    layer_norm(job, context);
  }

  void run(const SumTokensJob& job, const Context& context) const override {
    sum_tokens(job, context);
  }

  void run(const HeadJob& job, const Context& context) const override { head(job, context); }

  KernelShape kernel_shape(WeightFormat format, size_t rows) const override {
    KernelShape shape{};
    with_engine(format, rows, vector_pipes(),
                [&]<class Engine>(Engine) { shape = kernel_shape_of<Engine>(); });
    return shape;
  }

  size_t encoded_page_bytes(size_t head_size) const override {
    return Attention::encoded_page_bytes(head_size);
  }

 private:
  template <class Visit>
  static void with_engine(WeightFormat format, size_t rows, Pipes pipes, const Visit& visit) {
    format == WeightFormat::kBf16 ? Bf16Engines::choose(rows, pipes, visit)
                                  : Int8Engines::choose(rows, pipes, visit);
  }
};

}  // namespace amx::AMX_BACKEND
