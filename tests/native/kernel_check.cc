// Checks every job on every back end against a double-precision reference. It needs neither ONNX
// Runtime nor Python, so it runs under sanitizers and CPU emulators.
//
// Usage: kernel_check SEEDS [BACK_END...]     The default is all that this CPU can run.
#include <iostream>
#include <numeric>
#include <utility>

#include "cache_check.h"
#include "kernels/key_path.h"
#include "reference.h"
#include "trial.h"

namespace amx::check {
namespace {

// The relative deviation of a sum of products, from the rounding of both operands. Rounding to a
// step has a deviation of step / sqrt(12). bf16's step is 2^-8 to 2^-7 of a value, and int8's is
// 1/127 of a row's largest, which the rotation puts at three deviations or so. An
// int16 key has a step of 1/32,600 of its norm, which in a wide head is 11 times an element.
constexpr double kFp32Noise = 5e-7;
constexpr double kInt16Noise = 1.5e-4;
constexpr double kBf16Noise = 0.0024;
constexpr double kInt8Noise = 0.01;

// Large enough to show in the results, and to keep a short vector's norm from magnifying the noise.
constexpr float kEpsilon = 0.25;
constexpr size_t kBuckets = 9;

double gemm_noise(const Trial& trial) {
  return trial.format() == WeightFormat::kBf16 ? kBf16Noise : kInt8Noise;
}

double attention_noise(const Trial& trial) {
  const std::string_view type = trial.isa().attention_as;
  return type == "bf16" ? kBf16Noise : type == "int16" ? kInt16Noise : kFp32Noise;
}

// Some trials have more tokens than a slab or an attention task takes, and narrow rows to pay for
// it.
struct Extent {
  size_t tokens;
  size_t most_channels;
};

Extent draw_extent(Trial& trial) {
  if (trial.seed() % 7 == 3) return {trial.between(770, 830), 36};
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
                      .activation = trial.activation(),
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
                        .weights = weights.packed,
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
  const LinearJob job{.x = x, .weights = weights.packed, .out = trial.blank(tokens, outputs)};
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
  const MlpJob job{.x = trial.random(tokens, width),
                   .norm = {trial.vector_or_none(width), kEpsilon},
                   .up = up.packed,
                   .up_bias = trial.random_or_none(1, up.plain.rows, 0.5).data,
                   .activation = trial.activation(),
                   .down = down.packed,
                   .down_bias = trial.vector_or_none(width),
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
                   .weights = weights.packed,
                   .bias = trial.vector_or_none(weights.plain.rows),
                   .heads = heads,
                   .query_norm = {trial.vector_or_none(heads.size), kEpsilon},
                   .key_norm = {trial.vector_or_none(heads.size), kEpsilon},
                   .rotary = trial.random_or_none(tokens, heads.size, std::sqrt(0.5)),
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

RelativePositions draw_relative(Trial& trial, const Heads& heads, const Guarded<int64_t>& buckets) {
  if (heads.queries != heads.keys || trial.toss()) return {};
  return {{buckets.data, buckets.rows},
          trial.random_or_none(kBuckets, heads.queries, 0.5),
          trial.random_or_none(kBuckets, heads.query_width(), 0.5),
          trial.random_or_none(kBuckets, heads.query_width(), 0.5)};
}

void check_attention(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const Heads heads = draw_heads(trial, most);
  const bool causal = trial.toss();
  // Two cached starts, whose pages lie anywhere.
  constexpr size_t kPages = 10;
  const Matrix<float> pages = trial.random(kPages, kPageTokens * heads.kv_width());
  const Guarded<int32_t> block_table(
      2 * kPages, 1, [&] { return static_cast<int32_t>(trial.between(0, kPages - 1)); });
  const CachedStart starts[] = {{static_cast<int32_t>(trial.size(150)), 0},
                                {static_cast<int32_t>(trial.size(150)), kPages}};
  // A forest whose trees branch about three times in all, or else about three rows.
  size_t token = 0;
  const size_t padding = trial.toss() ? trial.between(0, tokens / 2) : 0;
  const size_t attended = tokens - padding;
  int32_t gap = kNoParent;
  const Guarded<int32_t> parents(tokens, 1, [&, tokens = tokens] {
    const size_t before = token++;
    if (before >= attended) {  // Padding, in about three gaps.
      if (before == attended || trial.between(0, padding) < 2)
        gap = static_cast<int32_t>(trial.between(0, attended)) - 1;
      return gap;
    }
    if (before > 0 && trial.between(0, tokens) >= 3) return static_cast<int32_t>(before) - 1;
    if (!causal) return kNoParent;
    return trial.toss() ? parent_for_start(trial.between(0, 1))
                        : static_cast<int32_t>(trial.between(0, before)) - 1;
  });
  const Guarded<int32_t> columns(tokens, 1);
  for (size_t i = 0; i < tokens; ++i) {
    const int32_t parent = parents.data[i];
    const size_t hole = trial.between(0, 40) == 0 ? trial.size(30) : 0;
    columns.data[i] = static_cast<int32_t>(hole);
    if (parent >= 0) columns.data[i] += columns.data[parent] + 1;
    if (parent < kNoParent) columns.data[i] += starts[start_of_parent(parent)].tokens;
    if (i > attended && parent == parents.data[i - 1]) {
      columns.data[i] = columns.data[i - 1] + 1 + static_cast<int32_t>(hole);
    } else if (i >= attended && !causal && parent >= 0 && parents.data[parent] == kNoParent) {
      columns.data[i] -= static_cast<int32_t>(trial.between(0, 60));  // before the row's start
    }
  }
  const Guarded<int64_t> buckets(2 * trial.between(0, 90) + 1, 1, [&] {
    return static_cast<int64_t>(trial.between(0, kBuckets - 1));
  });
  const Guarded<int64_t> picked = draw_query_rows(trial, tokens);
  const size_t queries = picked.rows > 0 ? picked.rows : tokens;
  // Scores with a deviation of 2: a few keys take most of the weight, so a wrong one shows.
  const AttentionJob job{.q = trial.random(queries, heads.query_width()),
                         .kv = trial.random(tokens, heads.kv_width()),
                         .pages = {pages.data, kPages, pages.stride, heads.size},
                         .starts = starts,
                         .block_table = block_table.data,
                         .parents = parents.data,
                         .columns = columns.data,
                         .query_rows = picked.rows > 0 ? picked.data : nullptr,
                         .padding = padding,
                         .padding_sees_keys = trial.between(0, 5) > 0,
                         .heads = heads,
                         .scale = static_cast<float>(2 / std::sqrt(heads.size)),
                         .causal = causal,
                         .window = trial.toss() ? trial.size(150) : 0,
                         .relative = draw_relative(trial, heads, buckets),
                         .out = trial.blank(queries, heads.query_width())};
  trial.run(job, {job.out});
  Trial::expect(job.out, 2 * attention_noise(trial), [&](size_t row) {
    reference::Row expected = reference::attention(job, row);
    const bool is_keyless = std::isnan(expected[0]);
    require(sees_a_key(job, row) != is_keyless, "sees_a_key is wrong about query ", row);
    if (is_keyless) {  // Its result is left to the caller.
      std::ranges::fill(expected, 0);
      std::fill_n(job.out[row], job.out.columns, 0.0F);
    }
    return expected;
  });
}

// Pages that hold `kv`, and until then held another row, with its encoded forms.
KvPages fill_pages(Trial& trial, const Heads& heads, Matrix<const float> kv,
                   const int32_t* block_table) {
  const size_t bytes =
      trial.seed() % 6 != 5 ? trial.isa().backend()->encoded_page_bytes(heads.size) : 0;
  const size_t encoded = EncodedPage::floats_for(bytes);
  const Matrix<float> memory =
      trial.random(ceil_div(kv.rows, kPageTokens), kPageTokens * kv.columns + heads.keys * encoded);
  const KvPages pages{memory.data, memory.rows, memory.stride, heads.size, encoded, heads.keys};
  for (size_t i = 0; encoded > 0 && i < pages.count * heads.keys; ++i)
    pages.encoded(i / heads.keys, i % heads.keys).publish();
  std::vector<TokenStore> stores;
  constexpr auto kSlots = static_cast<int32_t>(kPageTokens);
  for (int32_t token = 0; std::cmp_less(token, kv.rows); ++token)
    stores.push_back({token, block_table[token / kSlots], token % kSlots});
  write_pages(pages, kv, stores, {}, ThreadPool(1));
  return pages;
}

// A few queries after a cached start must get the bits that they get among all those of their row.
void check_decoding(Trial& trial) {
  const size_t tokens =
      trial.toss() ? trial.size(70) : 128 * trial.between(1, 2) + trial.between(0, 20);
  const size_t kv_heads = trial.between(1, 2);
  const Heads heads{kv_heads * trial.between(1, trial.toss() ? 2 : 9), kv_heads,
                    trial.size(tokens > 70 ? 40 : 130)};
  const Matrix<float> q = trial.random(tokens, heads.query_width());
  const Matrix<float> kv = trial.random(tokens, heads.kv_width());
  // Outlier channels, and among them queries so large that int16 leaves them to fp32.
  for (size_t i = trial.between(0, 3); i > 0; --i) {
    const size_t channel = trial.between(0, kv.columns - 1);
    for (size_t row = 0; row < tokens; ++row) kv[row][channel] *= 40;
  }
  for (size_t i = 0; i < tokens; ++i)
    q[trial.between(0, tokens - 1)][trial.between(0, q.columns - 1)] *= 100;
  const Guarded<int32_t> parents(tokens, 1);
  std::iota(parents.data, parents.data + parents.rows, -1);
  const Guarded<int32_t> columns(tokens, 1);
  std::iota(columns.data, columns.data + columns.rows, 0);
  AttentionJob job{.q = q,
                   .kv = kv,
                   .parents = parents.data,
                   .columns = columns.data,
                   .heads = heads,
                   .scale = static_cast<float>(2 / std::sqrt(heads.size)),
                   .causal = trial.seed() % 4 != 3,
                   .window = trial.toss() ? trial.size(150) : 0,
                   .out = trial.blank(tokens, q.columns)};
  trial.run(job, {job.out});
  const Matrix<float> prefilled = job.out;

  const Guarded<int32_t> block_table(ceil_div(tokens, kPageTokens), 1);
  std::iota(block_table.data, block_table.data + block_table.rows, 0);
  std::shuffle(block_table.data, block_table.data + block_table.rows, std::mt19937(trial.seed()));
  job.pages = fill_pages(trial, heads, kv, block_table.data);
  job.block_table = block_table.data;

  for (const size_t most : {1, 1, 2, 4, 9, 30}) {
    const size_t count = trial.between(1, std::min(most, tokens));
    const size_t first = trial.toss() ? tokens - count : trial.between(0, tokens - count);
    const size_t cached = !job.causal ? 0 : trial.toss() ? first : trial.between(0, first);
    const CachedStart start{static_cast<int32_t>(cached), 0};
    const Guarded<int64_t> picked(count, 1);
    std::iota(picked.data, picked.data + picked.rows, first - cached);
    parents.data[0] = cached > 0 ? parent_for_start(0) : kNoParent;
    job.q = {q[first], count, q.columns};
    job.kv = {kv[cached], tokens - cached, kv.columns};
    job.starts = &start;
    job.columns = columns.data + cached;
    job.query_rows = picked.data;
    job.out = trial.blank(count, q.columns);
    trial.run(job, {job.out});
    require(std::memcmp(job.out[0], prefilled[first], count * q.columns * sizeof(float)) == 0,
            "the bits change for ", count, " queries from ", first, ", with ", cached,
            " tokens cached and a window of ", job.window);
  }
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

void check_layer_norm(Trial& trial) {
  const auto [tokens, most] = draw_extent(trial);
  const size_t width = trial.size(most);
  const LayerNormJob job{.x = trial.random(tokens, width),
                         .norm = {trial.random(1, width).data, kEpsilon},
                         .bias = trial.vector_or_none(width),
                         .out = trial.blank(tokens, width)};
  trial.run(job, {job.out});
  Trial::expect(job.out, kFp32Noise, [&](size_t row) { return reference::layer_norm(job, row); });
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
    {"RMSNorm", check_rms_norm},
    {"LayerNorm", check_layer_norm},
    {"head", check_head},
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
