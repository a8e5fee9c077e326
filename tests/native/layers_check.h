// Whole layers must give the very bits that their parts give one after the other, each of which is
// checked against the reference. The parts know no groups, no crew and no bf16 between them.
#pragma once

#include "attention_check.h"
#include "recurrence_check.h"

namespace amx::check {

class LayerParts {
 public:
  LayerParts(Trial& trial, const LayersJob& job) : trial_(trial), job_(job), x_(job.x) {}

  Matrix<const float> run() {
    for (const LayerSpec& layer : job_.layers) {
      mixer_half(layer, &layer == &job_.layers.back() ? job_.query_rows : nullptr);
      const Matrix<float> result = trial_.blank(x_.rows, x_.columns);
      trial_.run_plainly(MlpJob{enter(layer.mlp_norm), {}, layer.mlp, {}, result});
      leave(result, layer.mlp_result_norm, nullptr);
    }
    return normed(x_, job_.final_norm);
  }

 private:
  void mixer_half(const LayerSpec& layer, const int64_t* query_rows) {
    const size_t count = query_rows != nullptr ? job_.out.rows : x_.rows;
    const Matrix<const float> input = enter(layer.attention_norm);
    const Matrix<float> mixed = trial_.blank(count, layer.output.weights.inputs);
    const Matrix<float> result = trial_.blank(count, x_.columns);
    std::visit([&](const auto& mixer) { mix(mixer, input, query_rows, mixed); }, layer.mixer);
    trial_.run_plainly(LinearJob{mixed, layer.output, {}, result});
    leave(result, layer.attention_result_norm, query_rows);
  }

  void mix(const AttentionMixer& mixer, Matrix<const float> x, const int64_t* query_rows,
           Matrix<float> out) {
    const Matrix<float> q = trial_.blank(out.rows, out.columns);
    const Matrix<float> kv = trial_.blank(x.rows, mixer.qkv.heads.kv_width());
    trial_.run_plainly(QkvJob{x, {}, mixer.qkv, query_rows, q, kv});
    trial_.run_plainly(AttentionJob{q, kv, mixer.attention, job_.plan, query_rows, out});
    // No job is a sigmoid, so the gates here have biases that open them or shut them all the way.
    for (size_t i = 0; mixer.gate && i < out.rows * out.columns; ++i)
      out.data[i] *= mixer.gate->bias[i % out.columns] > 0 ? 1 : 0x1p-100F;
  }

  void mix(const RecurrentMixer& mixer, Matrix<const float> x, const int64_t* query_rows,
           Matrix<float> out) {
    const Matrix<float> projected = trial_.blank(x.rows, mixer.projection.weights.outputs);
    const Matrix<float> all = trial_.blank(x.rows, out.columns);
    trial_.run_plainly(LinearJob{x, mixer.projection, {}, projected});
    trial_.run_plainly(RecurrenceJob{projected, mixer.recurrence, job_.plan, all});
    for (size_t row = 0; row < out.rows; ++row)
      std::copy_n(all[query_rows != nullptr ? query_rows[row] : row], out.columns, out[row]);
  }

  Matrix<const float> normed(Matrix<const float> x, Norm norm) {
    if (!norm.is_given()) return x;
    const Matrix<float> out = trial_.blank(x.rows, x.columns);
    trial_.run_plainly(NormJob{x, norm, out});
    return out;
  }

  Matrix<const float> enter(Norm norm) {
    const Matrix<const float> input = normed(x_, norm);
    if (job_.post_norm) x_ = input;
    return input;
  }

  void leave(Matrix<float> result, Norm norm, const int64_t* query_rows) {
    const Matrix<const float> term = normed(result, norm);
    for (size_t row = 0; row < result.rows; ++row) {
      const float* residual = x_[query_rows != nullptr ? query_rows[row] : row];
      std::transform(term[row], term[row + 1], residual, result[row], std::plus());
    }
    x_ = result;
  }

  Trial& trial_;
  const LayersJob& job_;
  Matrix<const float> x_;
};

inline void check_layers(Trial& trial) {
  // Some have tokens for several groups, and some a text that is too long for any.
  const bool is_large = trial.seed() % 4 == 1;
  const size_t tokens = is_large ? trial.between(790, 900) : trial.size(80);
  const size_t width = trial.size(is_large ? 33 : 100);
  const size_t keys = is_large ? 1 : trial.between(1, 2);
  const Heads heads{keys * trial.between(1, 2), keys, trial.toss() ? 32 : 2 * trial.size(20)};
  const bool centres = trial.toss();
  const auto norm = [&] {
    return Norm{trial.vector_or_none(width), kEpsilon, centres, trial.vector_or_none(width)};
  };
  const auto linear = [&](size_t outputs, size_t inputs, bool gated = false) {
    return LinearSpec{trial.random_weights(outputs, inputs, gated).packed,
                      trial.vector_or_none(outputs)};
  };

  const bool causal = trial.toss();
  const auto draw_mixer = [&]() -> std::pair<decltype(LayerSpec::mixer), size_t> {
    if (causal && trial.toss()) {
      const RecurrenceSpec spec = draw_recurrence(trial, 20);
      return {RecurrentMixer{linear(spec.shape.projected(), width), spec}, spec.shape.outputs()};
    }
    const size_t mixed = heads.query_width();
    const Weights qkv = trial.random_weights(mixed + heads.kv_width(), width);
    AttentionMixer mixer{draw_qkv(trial, qkv, heads, tokens), draw_attention(trial, heads)};
    if (trial.between(0, 3) == 0) {
      float* biases = trial.blank(1, mixed).data;
      std::generate_n(biases, mixed, [&] { return trial.toss() ? 1e6F : -1e6F; });
      mixer.gate = {trial.random_weights(mixed, width).packed, biases};
    }
    return {mixer, mixed};
  };

  std::vector<LayerSpec> layers;
  for (size_t count = is_large ? 2 : trial.between(1, 3); layers.size() < count;) {
    const size_t hidden = trial.size(is_large ? 40 : 100);
    const bool gated = trial.toss();
    const auto [mixer, mixed] = draw_mixer();
    layers.push_back({norm(),
                      mixer,
                      linear(width, mixed),
                      norm(),
                      norm(),
                      {linear((gated ? 2 : 1) * hidden, width, gated), linear(width, hidden)},
                      norm()});
    layers.back().mlp.up.activation = trial.activation();
  }
  RandomTree tree(trial, tokens, trial.seed() % 8 == 5 ? 0 : 1 + tokens / 20, causal, {});
  tree.plan.cacheable = tree.plan.causal && trial.toss();
  const Guarded<int64_t> picked = draw_query_rows(trial, tokens);
  const LayersJob job{.x = trial.random(tokens, width),
                      .layers = layers,
                      .post_norm = trial.toss(),
                      .final_norm = norm(),
                      .plan = tree.plan,
                      .query_rows = picked.rows > 0 ? picked.data : nullptr,
                      .out = trial.blank(picked.rows > 0 ? picked.rows : tokens, width)};
  trial.run(job, {job.out});
  const Matrix<const float> expected = LayerParts(trial, job).run();
  const auto [found, wanted] = std::mismatch(job.out[0], job.out[job.out.rows], expected.data);
  if (found == job.out[job.out.rows]) return;
  throw std::invalid_argument(
      join("element ", found - job.out.data, " is ", *found, ", and the parts give ", *wanted));
}

}  // namespace amx::check
