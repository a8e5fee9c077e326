// A stack of transformer layers. Groups of texts go through all of it on their own
// (token_groups.h), and nothing but the residual stream is kept in fp32 from one layer to the next.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/common/attention/attention.h"
#include "kernels/common/mlp.h"
#include "kernels/common/qkv.h"
#include "kernels/common/recurrence/recurrence.h"
#include "kernels/crew.h"
#include "kernels/token_groups.h"

namespace amx::AMX_BACKEND {

// The weights that a mixer's input meets first.
inline const PackedWeights& first_weights(const LayerSpec& layer) {
  if (const auto* mixer = std::get_if<RecurrentMixer>(&layer.mixer))
    return mixer->projection.weights;
  return std::get<AttentionMixer>(layer.mixer).qkv.weights;
}

inline AMX_KERNEL void apply_gate(const float* gates, size_t size, float* x) {
  for_each_slot(size, [=](auto at) { at.store(times_sigmoid(at.load(x), at.load(gates)), x); });
}

// One group's way through the layers.
template <class Attention>
class GroupRun {
 public:
  // `stream` has a row for each token of the job.
  GroupRun(const LayersJob& job, const TokenGroup& group, Matrix<float> stream)
      : job_(job),
        group_(group),
        plan_(group.plan(job.plan)),
        x_{job.x, group.tokens.data(), group.tokens.size()},
        stream_{stream, x_.picked, x_.count} {}

  // Whether a layer is done so soon that the gate can wait for it, even on one thread.
  bool is_short() const {
    constexpr double kMostProducts = 1.5e10;
    const LayerSpec& layer = job_.layers.front();
    size_t products =
        2 * layer.output.weights.inputs * std::max(0, std::ranges::max(plan_.columns));
    for (const PackedWeights* weights : {&first_weights(layer), &layer.output.weights,
                                         &layer.mlp.up.weights, &layer.mlp.down.weights})
      products += weights->columns() * weights->inputs;
    return x_.count <= kSlabRows && static_cast<double>(products * x_.count) <= kMostProducts;
  }

  // Returns whether there are more.
  bool run_layer(const Kernels& kernels) {
    const LayerSpec& layer = job_.layers[done_++];
    const bool is_last = done_ == job_.layers.size();
    const bool picks = is_last && job_.query_rows != nullptr;
    std::visit([&](const auto& mixer) { mixer_half(layer, mixer, picks, kernels); }, layer.mixer);
    const Input input = enter(layer.mlp_norm);
    mlp(input, layer.mlp, leave(layer.mlp_result_norm), kernels);
    if (is_last && job_.final_norm.is_given()) norm_rows(x_, job_.final_norm, {}, stream_, kernels);
    return !is_last;
  }

 private:
  // A half's input and its output. Each leaves x_ where the residual stream will then be.
  Input enter(Norm norm) {
    if (!job_.post_norm || !norm.is_given()) return {x_, norm};
    return {std::exchange(x_, stream_), norm, stream_};
  }
  Output leave(Norm norm) { return {stream_, std::exchange(x_, stream_), norm}; }

  // From here on there are only the queries.
  void pick() {
    x_ = {x_.matrix, group_.query_tokens.data(), group_.query_tokens.size()};
    stream_ = {job_.out, group_.query_numbers.data(), x_.count};
  }

  void mixer_half(const LayerSpec& layer, const RecurrentMixer& mixer, bool picks,
                  const Kernels& kernels) {
    if (chunks_.empty()) chunks_ = cut_into_chunks(plan_);
    const RecurrenceShape& shape = mixer.recurrence.shape;
    Scratch scratch;
    const Matrix<float> mixed = take_matrix(scratch, x_.count, shape.outputs());
    {
      Scratch until_mixed;
      const Matrix<float> projected = take_matrix(until_mixed, x_.count, shape.projected());
      linear(enter(layer.attention_norm), mixer.projection, {{projected}}, kernels);
      recur({projected, mixer.recurrence, plan_, mixed}, chunks_, kernels);
    }
    if (picks) pick();
    linear({{mixed, picks ? group_.query_rows.data() : nullptr, x_.count}}, layer.output,
           leave(layer.attention_result_norm), kernels);
  }

  void mixer_half(const LayerSpec& layer, const AttentionMixer& mixer, bool picks,
                  const Kernels& kernels) {
    const auto [heads, kv_heads, size] = mixer.qkv.heads;
    const size_t count = picks ? group_.query_rows.size() : x_.count;
    const PackedWeights& weights = layer.output.weights;
    Scratch scratch;
    AttentionOutput attended;
    if (kernels.gemm_for(weights.format, count, kernels.pipes).takes_bf16_tiles() &&
        size % PageLayout::kStepChannels == 0 && !mixer.gate) {
      attended.operand = kernels.operand(scratch, count, weights);
    } else {
      attended.rows = take_matrix(scratch, count, heads * size);
    }
    {
      Scratch until_attended;
      const QkvOutput projected{
          HeadArray::take(until_attended, count, heads, size, Attention::kTakesBf16),
          HeadArray::take(until_attended, x_.count, 2 * kv_heads, size, Attention::kTakesBf16),
          query_factor(mixer.attention)};
      const QueryTokens in_run{group_.query_tokens.data(), count};
      qkv(enter(layer.attention_norm), mixer.qkv, picks ? std::optional(in_run) : std::nullopt,
          projected, kernels);
      const QueryTokens in_group{picks ? group_.query_rows.data() : nullptr, count};
      attention<Attention>({mixer.attention, plan_, projected.q, projected.kv, in_group, attended},
                           kernels);
    }
    if (picks) pick();
    if (mixer.gate) {
      const Matrix<float> gates = take_matrix(scratch, count, heads * size);
      linear({x_, job_.post_norm ? Norm() : layer.attention_norm}, *mixer.gate, {{gates}}, kernels);
      for_each_row(count, kernels,
                   [&](size_t row) { apply_gate(gates[row], gates.columns, attended.rows[row]); });
    }
    const Output output = leave(layer.attention_result_norm);
    if (!attended.operand) return linear({{attended.rows}}, layer.output, output, kernels);
    for_each_slab(count, [&](Range slab) {
      project(attended.operand->part(slab), layer.output, output.part(slab), kernels);
    });
  }

  const LayersJob& job_;
  const TokenGroup& group_;
  const Plan plan_;
  Rows<const float> x_;
  Rows<float> stream_;
  std::vector<ChunkTree> chunks_;  // once a layer has needed them
  size_t done_ = 0;
};

// Each group reads the weights again, and the vector engines convert them again. The tiles are fast
// enough to wait for that unless they have many rows, or the model is narrow and its weights in L3.
inline GroupSizes group_sizes(const LayersJob& job, const Kernels& kernels) {
  const PackedWeights& weights = first_weights(job.layers.front());
  if (kernels.gemm_for(weights.format, kSlabRows, kernels.pipes).shape().uses_tiles)
    return {192, std::clamp<size_t>(weights.inputs * 2 / 3, 256, 512), kSlabRows};
  return {96, 256, kSlabRows};
}

template <class Attention>
void layers(const LayersJob& job, const Kernels& kernels) {
  const bool picks = job.query_rows != nullptr;
  const size_t threads = kernels.executor.threads();
  const std::vector<TokenGroup> groups = group_tokens(
      job.plan, {job.query_rows, picks ? job.out.rows : 0}, group_sizes(job, kernels), threads);

  const Memory memory = allocate(picks ? job.x.rows * job.x.columns * sizeof(float) : 0);
  Matrix<float> stream = job.out;
  if (picks) stream = {reinterpret_cast<float*>(memory.get()), job.x.rows, job.x.columns};

  std::vector<GroupRun<Attention>> short_runs;
  for (const TokenGroup& group : groups) {
    GroupRun<Attention> run(job, group, stream);
    if (run.is_short()) {
      short_runs.push_back(run);
    } else {
      const Scratch::Trimmer trimmer;
      while (run.run_layer(kernels)) continue;
    }
  }
  const Caches caches =
      short_runs.size() >= threads ? kernels.caches.of_one_thread() : kernels.caches;
  run_in_crew(kernels.executor, short_runs.size(), [&](size_t index, const Executor& executor) {
    return short_runs[index].run_layer(
        {{executor, kernels.tuning, kernels.pipes, caches}, kernels.gemm_for});
  });
  // Last, since a page may be copied from one that another group has written.
  for (const LayerSpec& layer : job.layers) {
    if (const auto* mixer = std::get_if<AttentionMixer>(&layer.mixer))
      copy_pages(mixer->attention, job.plan.copies);
  }
}

}  // namespace amx::AMX_BACKEND
