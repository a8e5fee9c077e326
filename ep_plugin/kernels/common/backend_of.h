// Puts a back end together from an engine for each weight format and a scheme for attention.
#pragma once

#include "kernels/backend.h"
#include "kernels/common/gemm.h"
#include "kernels/common/layers.h"
#include "kernels/common/sparse_head.h"

namespace amx::AMX_BACKEND {

template <GemmEngine Engine>
inline constexpr GemmOf<Engine> kGemm;

// Two engines with the same results: one for up to kFewRows rows, and one for more.
template <GemmEngine Few, size_t kFewRows, GemmEngine Many>
struct ByRows {
  static const Gemm& choose(size_t rows, Pipes /*pipes*/) {
    if (rows <= kFewRows) return kGemm<Few>;
    return kGemm<Many>;
  }
};

// Two engines with the same results, for the two kinds of core. One strip waits for memory on
// either.
template <GemmEngine Shared, GemmEngine SpareAdders>
struct ByPipes {
  static const Gemm& choose(size_t rows, Pipes pipes) {
    if (pipes == Pipes::kShared || rows <= Shared::kMr) return kGemm<Shared>;
    return kGemm<SpareAdders>;
  }
};

template <class Engine>
using Always = ByRows<Engine, 0, Engine>;

// The engines for int8 also take int4, which the GEMM expands for them. The jobs for the parts of a
// layer call the very steps that whole layers are made of.
template <class Bf16Engines, class Int8Engines, class Attention, class Int4Engines = Int8Engines>
class BackendOf final : public Backend {
 public:
  void run(const LayersJob& job, const Context& context) const override {
    layers<Attention>(job, {context, gemm_for});
  }

  void run(const LinearJob& job, const Context& context) const override {
    linear({{job.x}}, job.linear, {{job.out}, {job.residual}}, {context, gemm_for});
  }

  void run(const QkvJob& job, const Context& context) const override {
    const size_t size = job.qkv.heads.size;
    const QueryTokens queries{job.query_rows, job.q.rows};
    qkv({{job.x}, job.norm}, job.qkv,
        job.query_rows != nullptr ? std::optional(queries) : std::nullopt,
        {HeadArray::of(job.q, size), HeadArray::of(job.kv, size)}, {context, gemm_for});
  }

  void run(const AttentionJob& job, const Context& context) const override {
    const size_t size = job.attention.heads.size;
    attention<Attention>({job.attention,
                          job.plan,
                          HeadArray::of(job.q, size),
                          HeadArray::of(job.kv, size),
                          {job.query_rows, job.q.rows},
                          {job.out}},
                         context);
    copy_pages(job.attention, job.plan.copies);
  }

  void run(const RecurrenceJob& job, const Context& context) const override {
    recur(job, cut_into_chunks(job.plan), context);
  }

  void run(const MlpJob& job, const Context& context) const override {
    mlp({{job.x}, job.norm}, job.mlp, {{job.out}, {job.residual}}, {context, gemm_for});
  }

  void run(const NormJob& job, const Context& context) const override {
    norm_rows({job.x}, job.norm, {}, {job.out}, context);
  }

  void run(const SumTokensJob& job, const Context& context) const override {
    sum_tokens(job, context);
  }

  void run(const HeadJob& job, const Context& context) const override { head(job, context); }

  void run(const SparseHeadJob& job, const Context& context) const override {
    sparse_head(job, {context, gemm_for});
  }

  KernelShape kernel_shape(WeightFormat format, size_t rows) const override {
    return gemm_for(format, rows, vector_pipes()).shape();
  }

 private:
  static const Gemm& gemm_for(WeightFormat format, size_t rows, Pipes pipes) {
    if (format == WeightFormat::kInt4) return Int4Engines::choose(rows, pipes);
    return format == WeightFormat::kBf16 ? Bf16Engines::choose(rows, pipes)
                                         : Int8Engines::choose(rows, pipes);
  }
};

}  // namespace amx::AMX_BACKEND
