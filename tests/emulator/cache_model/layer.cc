// Runs one layer of a model on the back end amx and the model of a core, and prints each job's
// counts. bench/tiles.py builds it and makes the tables.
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
  void run(size_t count, void (*call)(const void*, size_t), const void* task) const override {
    size_t next = 0;
    emulator::on_every_thread([&] {
      for (emulator::wait_for_turn(); next < count; emulator::wait_for_turn()) call(task, next++);
    });
  }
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
  const PackedWeights qkv = random_weights({qkv_width, hidden, format});
  const PackedWeights output = random_weights({hidden, heads.query_width(), format});
  const PackedWeights up = random_weights({intermediate, hidden, format, decoder});
  const PackedWeights down = random_weights({hidden, intermediate, format});
  const auto norm = [](bool present, size_t size) {
    return present ? Norm{random_matrix(1, size).data, 1e-6F} : Norm{};
  };
  const auto bias = [&](size_t size) {
    return model.decoder ? nullptr : random_matrix(1, size).data;
  };

  // As in a session, where the arena reuses a tensor's memory once it has been read for good.
  const Matrix<float> x = random_matrix(tokens, hidden);
  const Matrix<float> y = random_matrix(tokens, hidden);
  const Matrix<float> q = random_matrix(tokens, heads.query_width());
  const Matrix<float> kv = random_matrix(tokens, heads.kv_width());
  const Matrix<float> attended = random_matrix(tokens, heads.query_width());
  const Matrix<float> rotary = decoder ? random_matrix(tokens, heads.size) : Matrix<float>{};
  const std::span counting(allocate<int32_t>(tokens + 1), tokens + 1);
  std::iota(counting.begin(), counting.end(), -1);

  const CoreExecutor executor;
  const Tuning tuning;
  const Context context{
      .executor = executor,
      .tuning = tuning,
      .caches = {{emulator::kL1Bytes, threads}, {emulator::kL2Bytes, threads}, threads}};
  const auto run = [&](std::string_view job_name, const auto& job) {
    traced::backend()->run(job, context);
    emulator::report(job_name);
  };

  run("QKV", QkvJob{.x = x,
                    .norm = norm(decoder, hidden),
                    .weights = qkv,
                    .bias = bias(qkv_width),
                    .heads = heads,
                    .query_norm = norm(decoder, heads.size),
                    .key_norm = norm(decoder, heads.size),
                    .rotary = rotary,
                    .q = q,
                    .kv = kv});
  run("Attention", AttentionJob{.q = q,
                                .kv = kv,
                                .parents = &counting[0],
                                .columns = &counting[1],
                                .heads = heads,
                                .scale = 1 / std::sqrt(static_cast<float>(heads.size)),
                                .causal = decoder,
                                .out = attended});
  run("Output",
      LinearJob{.x = attended, .weights = output, .bias = bias(hidden), .residual = x, .out = y});
  if (!decoder) run("LayerNorm", LayerNormJob{y, norm(true, hidden), bias(hidden), x});
  const auto [in, out] = decoder ? std::pair(y, x) : std::pair(x, y);
  run("MLP", MlpJob{.x = in,
                    .norm = norm(decoder, hidden),
                    .up = up,
                    .up_bias = bias(intermediate),
                    .activation = decoder ? Activation::kSilu : Activation::kGelu,
                    .down = down,
                    .down_bias = bias(hidden),
                    .residual = in,
                    .out = out});
  if (!decoder) run("LayerNorm", LayerNormJob{y, norm(true, hidden), bias(hidden), x});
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
