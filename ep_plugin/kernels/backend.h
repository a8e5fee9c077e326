// The kernels' interface. docs/operators.md says what each job computes. Callers check the shapes.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/blocking.h"
#include "kernels/cpu.h"
#include "kernels/executor.h"
#include "kernels/kv_pages.h"
#include "kernels/matrix.h"
#include "kernels/packed_weights.h"

namespace amx {

// RMSNorm; none at all if there is no gain.
struct Norm {
  const float* gain = nullptr;
  float epsilon = 0;
};

struct Heads {
  size_t queries = 0;
  size_t keys = 0;
  size_t size = 0;

  size_t query_width() const { return queries * size; }
  size_t kv_width() const { return 2 * keys * size; }
};

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu, kTanh };

// out = activation(x @ weights.T + bias) + residual
struct LinearJob {
  Matrix<const float> x;
  const PackedWeights& weights;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  Matrix<const float> residual = {};
  Matrix<float> out;
};

struct QkvJob {
  Matrix<const float> x;
  Norm norm;
  const PackedWeights& weights;
  const float* bias = nullptr;
  Heads heads;
  Norm query_norm = {};
  Norm key_norm = {};
  Matrix<const float> rotary = {};      // no rotation if empty
  const int64_t* query_rows = nullptr;  // [q.rows]; all rows if null
  Matrix<float> q;
  Matrix<float> kv;
};

// Terms of a score that depend on how far its key lies from its query. They need as many KV heads
// as query heads.
struct RelativePositions {
  std::span<const int64_t> buckets;  // for each distance from -R to R; no terms at all if empty
  Matrix<const float> bias;          // [buckets, heads]; each of these three may be empty
  Matrix<const float> keys;          // [buckets, heads * size], which the queries meet
  Matrix<const float> queries;       // the same, which the keys meet
};

struct AttentionJob {
  Matrix<const float> q;
  Matrix<const float> kv;
  // The starts of rows that earlier runs computed.
  KvPages pages = {};
  const CachedStart* starts = nullptr;
  const int32_t* block_table = nullptr;
  const int32_t* parents = nullptr;     // [kv.rows]: what comes before each (kv_pages.h)
  const int32_t* columns = nullptr;     // [kv.rows]: each one's place in its row, from 0
  const int64_t* query_rows = nullptr;  // [q.rows]: rows of kv; all rows if null
  // So many rows at the end of kv are padding: queries that no token sees. Their parents are as in
  // TokenPlan. The result of one that sees no key (key_path.h) is not written.
  size_t padding = 0;
  bool padding_sees_keys = true;
  Heads heads;
  float scale = 1;
  bool causal = true;  // If not, each row's tokens are consecutive, and none are cached.
  size_t window = 0;   // A key is seen if it is fewer columns away than this; always, if 0.
  RelativePositions relative = {};
  Matrix<float> out;

  size_t token_of(size_t query) const { return query_rows != nullptr ? query_rows[query] : query; }
  bool is_padding(size_t token) const { return token >= kv.rows - padding; }
};

// out = down(activation(up(norm(x)))) + residual. If `up` is gated, its first half goes through the
// activation and multiplies the second.
struct MlpJob {
  Matrix<const float> x;
  Norm norm;
  const PackedWeights& up;
  const float* up_bias = nullptr;
  Activation activation = Activation::kNone;
  const PackedWeights& down;
  const float* down_bias = nullptr;
  Matrix<const float> residual = {};
  Matrix<float> out;
};

struct RmsNormJob {
  Matrix<const float> x;
  Norm norm;
  Matrix<float> out;
};

struct LayerNormJob {
  Matrix<const float> x;
  Norm norm;
  const float* bias = nullptr;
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

struct Context {
  const Executor& executor;
  const Tuning& tuning;
  Pipes pipes = vector_pipes();     // It changes no result, so a test may try either.
  Caches caches = shared_caches();  // Nor do they.
};

// All kernels for one instruction set. They keep no state, so any thread may call them at any time.
class Backend {
 public:
  virtual void run(const LinearJob& job, const Context& context) const = 0;
  virtual void run(const QkvJob& job, const Context& context) const = 0;
  virtual void run(const AttentionJob& job, const Context& context) const = 0;
  virtual void run(const MlpJob& job, const Context& context) const = 0;
  virtual void run(const RmsNormJob& job, const Context& context) const = 0;
  virtual void run(const LayerNormJob& job, const Context& context) const = 0;
  virtual void run(const SumTokensJob& job, const Context& context) const = 0;
  virtual void run(const HeadJob& job, const Context& context) const = 0;

  virtual KernelShape kernel_shape(WeightFormat format, size_t rows) const = 0;
  // What attention would like for each EncodedPage, in whole cache lines; or 0.
  virtual size_t encoded_page_bytes(size_t head_size) const = 0;

 protected:
  ~Backend() = default;
};

}  // namespace amx
