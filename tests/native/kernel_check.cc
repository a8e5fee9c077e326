// Checks every job on every back end against a double-precision reference. It needs neither ONNX
// Runtime nor Python, so it runs under sanitizers and CPU emulators.
//
// Usage: kernel_check SEEDS [BACK_END...]     The default is all that this CPU can run.
#include <iostream>
#include <utility>

#include "attention_check.h"
#include "cache_check.h"
#include "draws.h"
#include "layers_check.h"
#include "recurrence_check.h"
#include "reference.h"
#include "sparse_head_check.h"

namespace amx::check {
namespace {

void check_linear(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t outputs = trial.size(most);
  const Weights weights = trial.random_weights(outputs, trial.size(2 * most));
  const LinearJob job{.x = trial.random(tokens, weights.plain.columns),
                      .linear = {weights.packed, trial.vector_or_none(outputs), trial.activation()},
                      .residual = trial.random_or_none(tokens, outputs),
                      .out = trial.blank(tokens, outputs)};
  trial.run(job, {job.out});
  Trial::expect(job.out, gemm_noise(trial),
                [&](size_t row) { return reference::linear(job, weights.plain, row); });
}

// A decoding step has a few rows, which other micro-kernels multiply than those of a prompt.
void check_few_rows(Trial& trial) {
  constexpr size_t kBatch = 70;  // past every engine's choice for few rows
  constexpr size_t kLargestStrip = 12;
  const size_t outputs = trial.size(100);
  const Weights weights = trial.random_weights(outputs, trial.size(700));
  const Matrix<float> x = trial.random(kBatch, weights.plain.columns);
  const auto product = [&](Range rows) {
    const LinearJob job{.x = {x[rows.begin], rows.size(), x.columns},
                        .linear = {weights.packed},
                        .out = trial.blank(rows.size(), outputs)};
    trial.run(job, {job.out});
    return job.out;
  };
  const Matrix<float> batch = product({0, kBatch});
  // Any four seeds of one format cover all counts up to a strip.
  for (size_t count = 1 + trial.seed() % 4; count <= kLargestStrip; count += 4) {
    const size_t first = trial.between(0, kBatch - count);
    const Matrix<float> few = product({first, first + count});
    require(std::memcmp(few.data, batch[first], count * outputs * sizeof(float)) == 0, count,
            " rows have other bits than in a batch");
  }
}

// Parallel rows come as near to overflow as Cauchy-Schwarz allows, and sparse ones hold the largest
// elements. The weights' lengths span an octave, so that some lie just under the one at which
// packing halves them.
void check_largest_sums(Trial& trial) {
  struct Case {
    size_t tokens, outputs, inputs, spacing;
  };
  constexpr Case kCases[] = {{1, 64, 1, 1},    {99, 64, 17, 16}, {99, 64, 49, 16},
                             {99, 64, 300, 1}, {2, 64, 4099, 1}, {2, 16, kMaxInputs, 1}};
  if (trial.seed() >= std::size(kFormats) * std::size(kCases)) return;
  const auto [tokens, outputs, inputs, spacing] = kCases[trial.seed() / std::size(kFormats)];
  const Matrix<float> plain = trial.blank(outputs, inputs);
  const Matrix<float> x = trial.blank(tokens, inputs);
  for (size_t k = 0; k < inputs; ++k) x[0][k] = k % spacing != 0 ? 0 : trial.toss() ? 1 : -1;
  for (size_t row = 1; row < tokens; ++row) {
    const float factor = trial.toss() ? 1e25F : -3;
    std::transform(x[0], x[1], x[row], [=](float sign) { return sign * factor; });
  }
  for (size_t n = 0; n < outputs; ++n) {
    const auto length = static_cast<float>(std::exp2(1.0 * n / outputs) * spacing / inputs);
    std::transform(x[0], x[1], plain[n], [=](float sign) { return sign * length; });
  }
  const Weights weights = trial.pack(plain);
  const LinearJob job{.x = x, .linear = {weights.packed}, .out = trial.blank(tokens, outputs)};
  trial.run(job, {job.out});
  Trial::expect(job.out, gemm_noise(trial),
                [&](size_t row) { return reference::linear(job, weights.plain, row); });
}

void check_mlp(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t width = trial.size(most);
  const size_t hidden = trial.size(most);
  const bool gated = trial.toss();
  const Weights up = trial.random_weights((gated ? 2 : 1) * hidden, width, gated);
  const Weights down = trial.random_weights(width, hidden);
  const MlpJob job{
      .x = trial.random(tokens, width),
      .norm = {trial.vector_or_none(width), kEpsilon},
      .mlp = {{up.packed, trial.random_or_none(1, up.plain.rows, 0.5).data, trial.activation()},
              {down.packed, trial.vector_or_none(width)}},
      .residual = trial.random_or_none(tokens, width),
      .out = trial.blank(tokens, width)};
  trial.run(job, {job.out});
  Trial::expect(job.out, std::sqrt(3) * gemm_noise(trial),  // of three GEMMs
                [&](size_t row) { return reference::mlp(job, up.plain, down.plain, row); });
}

void check_qkv(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const Heads heads = draw_heads(trial, most);
  const size_t width = trial.size(most);
  const Weights weights = trial.random_weights(heads.query_width() + heads.kv_width(), width);
  const Guarded<int64_t> picked = draw_query_rows(trial, tokens);
  const QkvJob job{.x = trial.random(tokens, width),
                   .norm = {trial.random(1, width).data, kEpsilon},
                   .qkv = draw_qkv(trial, weights, heads, tokens),
                   .query_rows = picked.rows > 0 ? picked.data : nullptr,
                   .q = trial.blank(picked.rows > 0 ? picked.rows : tokens, heads.query_width()),
                   .kv = trial.blank(tokens, heads.kv_width())};
  trial.run(job, {job.q, job.kv});
  Trial::expect(job.q, gemm_noise(trial), [&](size_t row) {
    return reference::qkv(job, weights.plain, picked.rows > 0 ? picked.data[row] : row);
  });
  Trial::expect(job.kv, gemm_noise(trial), [&](size_t row) {
    const reference::Row all = reference::qkv(job, weights.plain, row);
    return reference::Row(all.begin() + job.q.columns, all.end());
  });
}

void check_rms_norm(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t width = trial.size(most);
  const NormJob job{.x = trial.random(tokens, width),
                    .norm = {trial.random(1, width).data, kEpsilon},
                    .out = trial.blank(tokens, width)};
  trial.run(job, {job.out});
  Trial::expect(job.out, kFp32Noise, [&](size_t row) {
    return reference::normalised(reference::row_of(job.x, row), job.norm);
  });
}

void check_layer_norm(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t width = trial.size(most);
  const NormJob job{
      .x = trial.random(tokens, width),
      .norm = {trial.random(1, width).data, kEpsilon, true, trial.vector_or_none(width)},
      .out = trial.blank(tokens, width)};
  trial.run(job, {job.out});
  Trial::expect(job.out, kFp32Noise, [&](size_t row) {
    return reference::normalised(reference::row_of(job.x, row), job.norm);
  });
}

void check_sum_tokens(Trial& trial) {
  const size_t tokens = trial.size(50);
  const Guarded<int64_t> rows(trial.size(9), trial.size(20),
                              [&] { return static_cast<int64_t>(trial.between(0, tokens)) - 1; });
  const size_t width = trial.size(200);
  const SumTokensJob job{.x = trial.random(tokens, width),
                         .rows = rows,
                         .weights = trial.random(rows.rows, rows.columns),
                         .out = trial.blank(rows.rows, width)};
  trial.run(job, {job.out});
  Trial::expect(job.out, kFp32Noise, [&](size_t row) {
    reference::Row sum(width);
    for (size_t column = 0; column < rows.columns; ++column) {
      for (size_t k = 0; k < width && rows[row][column] >= 0; ++k)
        sum[k] += double{job.weights[row][column]} * job.x[rows[row][column]][k];
    }
    return sum;
  });
}

void check_head(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t width = trial.size(most);
  const size_t labels = trial.size(40);
  const HeadJob job{.x = trial.random(tokens, width),
                    .weights = trial.random(labels, width, 1 / std::sqrt(width)),
                    .bias = trial.vector_or_none(labels),
                    .activation = trial.activation(),
                    .out = trial.blank(tokens, labels)};
  trial.run(job, {job.out});
  Trial::expect(job.out, kFp32Noise, [&](size_t row) {
    reference::Row y = reference::product(reference::row_of(job.x, row), job.weights, job.bias);
    for (double& value : y) value = reference::activate(job.activation, value);
    return y;
  });
}

constexpr std::pair<const char*, void (*)(Trial&)> kChecks[] = {
    {"linear", check_linear},
    {"few rows", check_few_rows},
    {"largest sums", check_largest_sums},
    {"MLP", check_mlp},
    {"QKV", check_qkv},
    {"attention", check_attention},
    {"decoding", check_decoding},
    {"recurrence", check_recurrence},
    {"recurrent states", check_states},
    {"layers", check_layers},
    {"RMSNorm", check_rms_norm},
    {"LayerNorm", check_layer_norm},
    {"head", check_head},
    {"sparse head", check_sparse_head},
    {"token sums", check_sum_tokens}};

size_t count_failures(const Isa& isa, unsigned seeds) {
  size_t failures = 0;
  for (const auto& [name, check] : kChecks) {
    std::cout << isa.name << ": " << name << '\n';
    for (unsigned seed = 0; seed < seeds; ++seed) {
      Trial trial(isa, seed);
      try {
        check(trial);
      } catch (const std::invalid_argument& error) {
        ++failures;
        std::cout << "  FAILED with seed " << seed << ", " << name_of(trial.format())
                  << ", matrices" << trial.shapes() << ": " << error.what() << '\n';
      }
    }
  }
  return failures;
}

int run(std::span<char*> arguments) {
  require(!arguments.empty(), "usage: kernel_check SEEDS [BACK_END...]");
  std::vector<Isa> isas;
  for (const char* name : arguments.subspan(1)) isas.push_back(find_isa(name));
  if (isas.empty()) isas.assign(list_isas().begin(), list_isas().end());
  size_t failures = 0;
  for (const Isa& isa : isas) {
    if (!isa.obstacle().empty()) {
      std::cout << isa.name << ": skipped, as " << isa.obstacle() << '\n';
    } else {
      failures += count_failures(isa, std::stoul(arguments[0]));
    }
  }
  std::cout << "key-value cache\n";
  for (unsigned seed = 0; seed < std::stoul(arguments[0]); ++seed) check_cache(seed);
  std::cout << (failures == 0 ? "All checks passed" : join(failures, " checks failed")) << '\n';
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace amx::check

int main(int count, char** arguments) try {
  std::cout << std::unitbuf;  // A crash must not hide which check was running.
  return amx::check::run({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
