// Checks every job on every back end against a double-precision reference. It needs neither ONNX
// Runtime nor Python, so it runs under sanitizers and CPU emulators.
//
// Usage: kernel_check SEEDS [BACK_END...]     The default is all that this CPU can run.
#include <iostream>

#include "reference.h"
#include "trial.h"

namespace amx::check {
namespace {

// The relative deviation of a sum of products, from the rounding of both operands. Rounding to a
// step has a deviation of step / sqrt(12). bf16's step is 2^-8 to 2^-7 of a value, and int8's is
// 1/127 of a row's largest, which the rotation puts at three deviations or so.
constexpr double kFp32Noise = 5e-7;
constexpr double kBf16Noise = 0.0024;
constexpr double kInt8Noise = 0.01;

// Large enough to show in the results, and to keep a short vector's norm from magnifying the noise.
constexpr float kEpsilon = 0.25;

double product_noise(const Trial& trial) {
  return trial.format() == WeightFormat::kInt8 ? kInt8Noise : kBf16Noise;
}

// Some trials have more tokens than a slab or an attention task takes, and narrow rows to pay for
// it.
struct Extent {
  size_t tokens;
  size_t most_channels;
};

Extent draw_extent(Trial& trial) {
  if (trial.seed() % 9 == 8) return {trial.between(770, 830), 36};
  return {trial.size(trial.toss() ? 20 : 110), 200};
}

Heads draw_heads(Trial& trial, size_t most_channels) {
  const size_t keys = trial.between(1, 2);
  return {keys * trial.between(1, 3), keys, 2 * trial.size(most_channels / 3)};
}

// In any order and with repeats, or none.
Guarded<int64_t> draw_query_rows(Trial& trial, size_t tokens) {
  return {trial.between(0, 2) == 0 ? trial.size(40) : 0, 1,
          [&] { return static_cast<int64_t>(trial.between(0, tokens - 1)); }};
}

void check_linear(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t outputs = trial.size(most);
  const Weights weights = trial.random_weights(outputs, trial.size(2 * most));
  const LinearJob job{.x = trial.random(tokens, weights.plain.columns),
                      .weights = weights.packed,
                      .bias = trial.vector_or_none(outputs),
                      .activation = static_cast<Activation>(trial.between(0, 4)),
                      .residual = trial.toss() ? trial.random(tokens, outputs) : Matrix<float>{},
                      .out = trial.blank(tokens, outputs)};
  trial.run(job, {job.out});
  Trial::expect(job.out, product_noise(trial),
                [&](size_t row) { return reference::linear(job, weights.plain, row); });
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
  if (trial.seed() >= 2 * std::size(kCases)) return;
  const auto [tokens, outputs, inputs, spacing] = kCases[trial.seed() / 2];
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
  const LinearJob job{.x = x, .weights = weights.packed, .out = trial.blank(tokens, outputs)};
  trial.run(job, {job.out});
  Trial::expect(job.out, product_noise(trial),
                [&](size_t row) { return reference::linear(job, plain, row); });
}

void check_gated_mlp(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t width = trial.size(most);
  const size_t hidden = trial.size(most);
  const Weights gate_up = trial.random_weights(2 * hidden, width, /*gated=*/true);
  const Weights down = trial.random_weights(width, hidden);
  const GatedMlpJob job{.x = trial.random(tokens, width),
                        .norm = {trial.random(1, width).data, kEpsilon},
                        .gate_up = gate_up.packed,
                        .down = down.packed,
                        .out = trial.blank(tokens, width)};
  trial.run(job, {job.out});
  Trial::expect(
      job.out, std::sqrt(3) * product_noise(trial),  // of three products
      [&](size_t row) { return reference::gated_mlp(job, gate_up.plain, down.plain, row); });
}

void check_qkv(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const Heads heads = draw_heads(trial, most);
  const size_t width = trial.size(most);
  const Weights weights = trial.random_weights(heads.query_width() + heads.kv_width(), width);
  const Guarded<int64_t> picked = draw_query_rows(trial, tokens);
  const QkvJob job{.x = trial.random(tokens, width),
                   .norm = {trial.random(1, width).data, kEpsilon},
                   .weights = weights.packed,
                   .bias = trial.vector_or_none(weights.plain.rows),
                   .heads = heads,
                   .query_norm = {trial.vector_or_none(heads.size), kEpsilon},
                   .key_norm = {trial.vector_or_none(heads.size), kEpsilon},
                   .rotary = trial.random(tokens, heads.size, std::sqrt(0.5)),
                   .query_rows = picked.rows > 0 ? picked.data : nullptr,
                   .q = trial.blank(picked.rows > 0 ? picked.rows : tokens, heads.query_width()),
                   .kv = trial.blank(tokens, heads.kv_width())};
  trial.run(job, {job.q, job.kv});
  Trial::expect(job.q, product_noise(trial), [&](size_t row) {
    return reference::qkv(job, weights.plain, picked.rows > 0 ? picked.data[row] : row);
  });
  Trial::expect(job.kv, product_noise(trial), [&](size_t row) {
    const reference::Row all = reference::qkv(job, weights.plain, row);
    return reference::Row(all.begin() + job.q.columns, all.end());
  });
}

void check_attention(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const Heads heads = draw_heads(trial, most);
  const size_t cached = trial.toss() ? trial.size(150) : 0;
  // A forest whose trees branch about three times in all.
  size_t token = cached;
  const Guarded<int32_t> parents(tokens, 1, [&, tokens = tokens] {
    const size_t before = token++;
    return static_cast<int32_t>(trial.between(0, tokens) < 3 ? trial.between(0, before) : before) -
           1;
  });
  const Guarded<int64_t> picked = draw_query_rows(trial, tokens);
  const size_t queries = picked.rows > 0 ? picked.rows : tokens;
  // Scores with a deviation of 2: a few keys take most of the weight, so a wrong one shows.
  const AttentionJob job{.q = trial.random(queries, heads.query_width()),
                         .cached_kv = trial.random(cached, heads.kv_width()),
                         .kv = trial.random(tokens, heads.kv_width()),
                         .parents = parents.data,
                         .query_rows = picked.rows > 0 ? picked.data : nullptr,
                         .heads = heads,
                         .scale = static_cast<float>(2 / std::sqrt(heads.size)),
                         .out = trial.blank(queries, heads.query_width())};
  trial.run(job, {job.out});
  Trial::expect(job.out, 2 * (trial.isa() == "amx" ? kBf16Noise : kFp32Noise),
                [&](size_t row) { return reference::attention(job, row); });
}

void check_rms_norm(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t width = trial.size(most);
  const RmsNormJob job{.x = trial.random(tokens, width),
                       .norm = {trial.random(1, width).data, kEpsilon},
                       .out = trial.blank(tokens, width)};
  trial.run(job, {job.out});
  Trial::expect(job.out, kFp32Noise, [&](size_t row) {
    return reference::normalised(reference::row_of(job.x, row), job.norm);
  });
}

void check_head(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t width = trial.size(most);
  const size_t labels = trial.size(20);
  const HeadJob job{.x = trial.random(tokens, width),
                    .weights = trial.random(labels, width, 1 / std::sqrt(width)),
                    .bias = trial.vector_or_none(labels),
                    .out = trial.blank(tokens, labels)};
  trial.run(job, {job.out});
  Trial::expect(job.out, kFp32Noise, [&](size_t row) {
    return reference::product(reference::row_of(job.x, row), job.weights, job.bias);
  });
}

constexpr std::pair<const char*, void (*)(Trial&)> kChecks[] = {
    {"linear", check_linear}, {"largest sums", check_largest_sums}, {"gated MLP", check_gated_mlp},
    {"QKV", check_qkv},       {"attention", check_attention},       {"RMSNorm", check_rms_norm},
    {"head", check_head}};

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
  size_t failures = 0;
  for (const Isa& isa : isas.empty() ? list_isas() : isas) {
    if (isa.backend == nullptr) {
      std::cout << isa.name << ": skipped, as " << isa.obstacle << '\n';
    } else {
      failures += count_failures(isa, std::stoul(arguments[0]));
    }
  }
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
