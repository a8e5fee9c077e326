// Runs one layer of a model on the back end amx and the model of a core, and prints its counts.
// bench/kernels/tiles.py builds it and makes the tables.
//
//   layer qwen3-0.6b|bert-base bf16|int8 TOKENS THREADS
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "caches.h"
#include "core.h"
#include "kernels/backend.h"
#include "kernels/error.h"

namespace amx {
namespace traced {
const Backend* backend();
}
namespace {

struct Model {
  std::string_view name;
  size_t hidden;
  size_t intermediate;
  Heads heads;
  // With RMSNorm before each half, head norms, rotary positions and a gate. An encoder has biases,
  // and LayerNorm after each half.
  bool decoder;
};

constexpr Model kModels[] = {{"qwen3-0.6b", 1024, 3072, {16, 8, 128}, true},
                             {"bert-base", 768, 3072, {12, 12, 64}, false}};

class CoreExecutor final : public Executor {
 public:
  explicit CoreExecutor(size_t threads) : threads_(threads) {}

  size_t threads() const override { return threads_; }
  void pause() const override { emulator::idle(); }

 private:
  void run(size_t count, void (*call)(const void*, size_t), const void* task) const override {
    size_t next = 0;
    emulator::on_every_thread([&] {
      for (emulator::wait_for_turn(); next < count; emulator::wait_for_turn()) call(task, next++);
    });
  }

  size_t threads_;
};

// Pages of its own, so that none holds weights beside something else. They are never freed.
template <class T>
T* allocate(size_t count) {
  constexpr size_t kPage = emulator::PageTable::kPage;
  return static_cast<T*>(std::aligned_alloc(kPage, round_up(count * sizeof(T), kPage)));
}

Matrix<float> random_matrix(size_t rows, size_t columns, float bound = 1) {
  static std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): counts must repeat
  const Matrix<float> matrix{allocate<float>(rows * columns), rows, columns};
  std::generate(matrix[0], matrix[rows],
                [&] { return std::uniform_real_distribution(-bound, bound)(random); });
  return matrix;
}

PackedWeights random_weights(const WeightShape& shape) {
  const size_t size = WeightLayout(shape).size;
  const std::span bytes(allocate<std::byte>(size), size);
  const float bound = 1 / std::sqrt(static_cast<float>(shape.inputs));
  pack_weights(random_matrix(shape.outputs * (shape.gated ? 2 : 1), shape.inputs, bound), shape,
               bytes);
  emulator::mark_weights(bytes);
  return PackedWeights(bytes);
}

void run_layer(const Model& model, WeightFormat format, size_t tokens, size_t threads) {
  const auto& [name, hidden, intermediate, heads, decoder] = model;
  const size_t qkv_width = heads.query_width() + heads.kv_width();
  const auto vector = [](size_t size) { return random_matrix(1, size).data; };
  const auto bias = [&](size_t size) { return model.decoder ? nullptr : vector(size); };
  const auto norm = [&] {
    return Norm{vector(model.hidden), 1e-6F, !model.decoder, bias(model.hidden)};
  };
  const auto head_norm = [&] {
    return model.decoder ? Norm{vector(model.heads.size), 1e-6F} : Norm{};
  };

  const LayerSpec layer{
      .attention_norm = norm(),
      .qkv = {.weights = random_weights({qkv_width, hidden, format}),
              .bias = bias(qkv_width),
              .heads = heads,
              .query_norm = head_norm(),
              .key_norm = head_norm(),
              .rotary = decoder ? random_matrix(tokens, heads.size) : Matrix<float>{}},
      .attention = {.heads = heads, .scale = 1 / std::sqrt(static_cast<float>(heads.size))},
      .output = {random_weights({hidden, heads.query_width(), format}), bias(hidden)},
      .attention_result_norm = {},
      .mlp_norm = norm(),
      .mlp = {.up = {random_weights({intermediate, hidden, format, decoder}), bias(intermediate),
                     decoder ? Activation::kSilu : Activation::kGelu},
              .down = {random_weights({hidden, intermediate, format}), bias(hidden)}},
      .mlp_result_norm = {}};
  const std::span counting(allocate<int32_t>(tokens + 1), tokens + 1);
  std::iota(counting.begin(), counting.end(), -1);
  const Plan plan{.parents = counting.first(tokens),
                  .columns = counting.last(tokens),
                  .causal = decoder,
                  .cacheable = decoder};

  // Every layer but the first reads the residual stream where it writes it.
  const Matrix<float> stream = random_matrix(tokens, hidden);
  const CoreExecutor executor(threads);
  const Tuning tuning;
  traced::backend()->run(
      LayersJob{
          .x = stream, .layers = {&layer, 1}, .post_norm = !decoder, .plan = plan, .out = stream},
      {.executor = executor,
       .tuning = tuning,
       .caches = {{emulator::kL1Bytes, threads}, {emulator::kL2Bytes, threads}, threads}});
  emulator::report(name);
}

}  // namespace
}  // namespace amx

int main(int count, char** arguments) try {
  using namespace amx;
  require(count == 5, "usage: layer MODEL FORMAT TOKENS THREADS");
  const Model* model = std::ranges::find(kModels, arguments[1], &Model::name);
  require(model != std::end(kModels), "no such model: ", arguments[1]);
  const WeightFormat format = parse_weight_format(arguments[2]);
  const size_t tokens = std::stoul(arguments[3]);
  const size_t threads = std::stoul(arguments[4]);
  require(tokens > 0 && (threads == 1 || threads == 2), "it takes 1 or 2 threads, and some tokens");
  const std::string obstacle = missing_features("avx512f avx512bw avx512dq avx512vl avx512vnni");
  require(obstacle.empty(), obstacle);
  emulator::simulate(threads, [&] { run_layer(*model, format, tokens, threads); });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
