// The kernels' interface. docs/operators.md says what each job computes. Callers check the shapes.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/blocking.h"
#include "kernels/cpu.h"
#include "kernels/executor.h"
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

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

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
  Matrix<const float> rotary;
  const int64_t* query_rows = nullptr;  // [q.rows]; all rows if null
  Matrix<float> q;
  Matrix<float> kv;
};

struct AttentionJob {
  Matrix<const float> q;
  // Tokens are numbered through the rows of cached_kv, and then those of kv.
  Matrix<const float> cached_kv = {};
  Matrix<const float> kv;
  const int32_t* parents = nullptr;     // [kv.rows]: the token before each, or -1
  const int64_t* query_rows = nullptr;  // [q.rows]: rows of kv; all rows if null
  Heads heads;
  float scale = 1;
  Matrix<float> out;
};

struct GatedMlpJob {
  Matrix<const float> x;
  Norm norm;
  const PackedWeights& gate_up;
  const PackedWeights& down;
  Matrix<float> out;
};

struct RmsNormJob {
  Matrix<const float> x;
  Norm norm;
  Matrix<float> out;
};

struct HeadJob {
  Matrix<const float> x;
  Matrix<const float> weights;
  const float* bias = nullptr;
  Matrix<float> out;
};

struct Context {
  const Executor& executor;
  const Tuning& tuning;
  Pipes pipes = vector_pipes();  // It changes no result, so a test may try either.
};

// All kernels for one instruction set. They keep no state, so any thread may call them at any time.
class Backend {
 public:
  virtual void run(const LinearJob& job, const Context& context) const = 0;
  virtual void run(const QkvJob& job, const Context& context) const = 0;
  virtual void run(const AttentionJob& job, const Context& context) const = 0;
  virtual void run(const GatedMlpJob& job, const Context& context) const = 0;
  virtual void run(const RmsNormJob& job, const Context& context) const = 0;
  virtual void run(const HeadJob& job, const Context& context) const = 0;

  virtual KernelShape kernel_shape(WeightFormat format, size_t rows) const = 0;

 protected:
  ~Backend() = default;
};

}  // namespace amx
