// The kernels' interface. docs/operators.md says what each job computes. Callers check the shapes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "kernels/blocking.h"
#include "kernels/cpu.h"
#include "kernels/executor.h"
#include "kernels/kv_pages.h"
#include "kernels/matrix.h"
#include "kernels/packed_weights.h"
#include "kernels/plan.h"
#include "kernels/states.h"

namespace amx {

// RMSNorm or, if it centres, LayerNorm; none at all if there is no gain.
struct Norm {
  const float* gain = nullptr;
  float epsilon = 0;
  bool centres = false;
  const float* bias = nullptr;

  bool is_given() const { return gain != nullptr; }
};

struct Heads {
  size_t queries = 0;
  size_t keys = 0;
  size_t size = 0;

  size_t query_width() const { return queries * size; }
  size_t kv_width() const { return 2 * keys * size; }
};

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu, kTanh };

// A spec holds the weights and the settings of one part of a layer, and a job adds what it runs on.

struct LinearSpec {
  PackedWeights weights;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
};

struct QkvSpec {
  PackedWeights weights;
  const float* bias = nullptr;
  Heads heads;
  Norm query_norm = {};
  Norm key_norm = {};
  Matrix<const float> rotary = {};  // a row for each token; no rotation if empty
};

// Terms of a score that depend on how far its key lies from its query. They need as many KV heads
// as query heads.
struct RelativePositions {
  std::span<const int64_t> buckets;  // for each distance from -R to R; no terms at all if empty
  Matrix<const float> bias;          // [buckets, heads]; each of these three may be empty
  Matrix<const float> keys;          // [buckets, heads * size], which the queries meet
  Matrix<const float> queries;       // the same, which the keys meet; never with cached keys

  bool is_disentangled() const { return keys.data != nullptr || queries.data != nullptr; }
  int32_t farthest() const { return static_cast<int32_t>(buckets.size() / 2); }
  int32_t clamp(int32_t distance) const { return std::clamp(distance, -farthest(), farthest()); }
  size_t bucket(int32_t distance) const { return buckets[farthest() + clamp(distance)]; }
};

// What padding gets if the mask hides every key from it. That depends on the number with which the
// original graph hides a key.
enum class Keyless : uint8_t {
  kZeros,    // Minus infinity, with the NaN tidied away.
  kMean,     // A number so low that it swallows the scores.
  kSoftmax,  // One that leaves them their differences, as if there were no mask.
};

struct AttentionSpec {
  Heads heads;
  float scale = 1;
  size_t window = 0;  // A key is seen if it is fewer columns away than this; always, if 0.
  RelativePositions relative = {};
  bool padding_sees_keys = true;
  Keyless keyless = Keyless::kZeros;
  KvPages pages = {};  // to which the plan refers
};

// A short convolution or, if its shape says so, a gated delta rule. The plan must be causal.
struct RecurrenceSpec {
  RecurrenceShape shape;
  Matrix<const float> taps;  // [taps, channels], the earliest token's first
  // Of a delta rule: for each value head, and then the norm of each one's result.
  const float* rates = nullptr;
  const float* step_bias = nullptr;
  Norm norm = {};
  States states = {};  // to which the plan refers
};

// If `up` is gated, its first half goes through the activation and multiplies the second.
struct MlpSpec {
  LinearSpec up;
  LinearSpec down;
};

// A layer's mixer is the part in which tokens meet.
struct AttentionMixer {
  QkvSpec qkv;
  AttentionSpec attention;
  std::optional<LinearSpec> gate = std::nullopt;  // Its sigmoid multiplies attention's result.
};

struct RecurrentMixer {
  LinearSpec projection;
  RecurrenceSpec recurrence;
};

// Each of the two halves adds result_norm(half(norm(x))) to x. Any norm may be absent.
struct LayerSpec {
  Norm attention_norm;
  std::variant<AttentionMixer, RecurrentMixer> mixer;
  LinearSpec output;
  Norm attention_result_norm;
  Norm mlp_norm;
  MlpSpec mlp;
  Norm mlp_result_norm;
};

// Where a job has `query_rows`, its queries are those tokens, one for each row of its result.

struct LayersJob {
  Matrix<const float> x;
  std::span<const LayerSpec> layers;
  bool post_norm = false;  // Whether a half adds to norm(x), as in BERT, and not to x.
  Norm final_norm = {};
  Plan plan;
  const int64_t* query_rows = nullptr;  // of the last layer
  Matrix<float> out;
};

// out = activation(x @ weights.T + bias) + residual
struct LinearJob {
  Matrix<const float> x;
  LinearSpec linear;
  Matrix<const float> residual = {};
  Matrix<float> out;
};

struct QkvJob {
  Matrix<const float> x;
  Norm norm;
  QkvSpec qkv;
  const int64_t* query_rows = nullptr;
  Matrix<float> q;
  Matrix<float> kv;
};

struct AttentionJob {
  Matrix<const float> q;
  Matrix<const float> kv;
  AttentionSpec attention;
  Plan plan;
  const int64_t* query_rows = nullptr;
  Matrix<float> out;
};

struct RecurrenceJob {
  Matrix<const float> x;  // projected
  RecurrenceSpec recurrence;
  Plan plan;
  Matrix<float> out;
};

// out = down(up(norm(x))) + residual
struct MlpJob {
  Matrix<const float> x;
  Norm norm;
  MlpSpec mlp;
  Matrix<const float> residual = {};
  Matrix<float> out;
};

struct NormJob {
  Matrix<const float> x;
  Norm norm;
  Matrix<float> out;
};

struct HeadJob {
  Matrix<const float> x;
  Matrix<const float> weights;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  Matrix<float> out;
};

struct SumTokensJob {
  Matrix<const float> x;
  Matrix<const int64_t> rows;  // of x, or -1
  Matrix<const float> weights;
  Matrix<float> out;
};

enum class SparsePooling : uint8_t { kMax, kSum };

// Pools log(1 + relu(x @ weights.T + bias)) over each text's tokens.
struct SparseHeadJob {
  Matrix<const float> x;
  Matrix<const int64_t> rows;  // of x, or -1
  PackedWeights weights;
  const float* bias = nullptr;
  SparsePooling pooling = SparsePooling::kMax;
  size_t logarithms = 1;  // How often log(1 + x) is taken.
  Matrix<float> out;
};

struct Context {
  const Executor& executor;
  const Tuning& tuning;
  Pipes pipes = vector_pipes();     // It changes no result, so a test may try either.
  Caches caches = shared_caches();  // Nor do they.
};

// All kernels for one instruction set. They keep no state, so any thread may call them at any time.
class Backend {
 public:
  virtual void run(const LayersJob& job, const Context& context) const = 0;
  virtual void run(const LinearJob& job, const Context& context) const = 0;
  virtual void run(const QkvJob& job, const Context& context) const = 0;
  virtual void run(const AttentionJob& job, const Context& context) const = 0;
  virtual void run(const RecurrenceJob& job, const Context& context) const = 0;
  virtual void run(const MlpJob& job, const Context& context) const = 0;
  virtual void run(const NormJob& job, const Context& context) const = 0;
  virtual void run(const SumTokensJob& job, const Context& context) const = 0;
  virtual void run(const HeadJob& job, const Context& context) const = 0;
  virtual void run(const SparseHeadJob& job, const Context& context) const = 0;

  virtual KernelShape kernel_shape(WeightFormat format, size_t rows) const = 0;

 protected:
  ~Backend() = default;
};

}  // namespace amx
