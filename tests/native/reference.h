// What each job computes, in plain double precision. Each returns one row of the result.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "kernels/backend.h"

namespace amx::check::reference {

using Row = std::vector<double>;

inline Row row_of(Matrix<const float> x, size_t row) { return {x[row], x[row] + x.columns}; }

inline void normalise(std::span<double> x, Norm norm) {
  if (!norm.is_given()) return;
  const auto size = static_cast<double>(x.size());
  const double mean = norm.centres ? std::reduce(x.begin(), x.end()) / size : 0;
  for (double& value : x) value -= mean;
  const double rms =
      std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / size + norm.epsilon);
  for (size_t k = 0; k < x.size(); ++k)
    x[k] = x[k] * norm.gain[k] / rms + (norm.bias != nullptr ? norm.bias[k] : 0);
}

inline Row normalised(Row x, Norm norm) {
  normalise(x, norm);
  return x;
}

inline Row product(const Row& x, Matrix<const float> weights, const float* bias = nullptr) {
  Row y(weights.rows);
  for (size_t n = 0; n < y.size(); ++n) {
    y[n] = std::inner_product(x.begin(), x.end(), weights[n], bias != nullptr ? bias[n] : 0.0);
  }
  return y;
}

inline double activate(Activation activation, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::kRelu:
      return std::max(x, 0.0);
    case Activation::kGelu:
      return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kTanh:
      return std::tanh(x);
    default:
      return x;
  }
}

inline Row linear(const LinearJob& job, Matrix<const float> weights, size_t row) {
  Row y = product(row_of(job.x, row), weights, job.linear.bias);
  for (size_t n = 0; n < y.size(); ++n) {
    y[n] = activate(job.linear.activation, y[n]) +
           (job.residual.data != nullptr ? job.residual[row][n] : 0);
  }
  return y;
}

inline Row mlp(const MlpJob& job, Matrix<const float> up, Matrix<const float> down, size_t row) {
  const Row first = product(normalised(row_of(job.x, row), job.norm), up, job.mlp.up.bias);
  Row hidden(down.columns);
  for (size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] = activate(job.mlp.up.activation, first[i]) *
                (job.mlp.up.weights.gated ? first[hidden.size() + i] : 1);
  }
  Row y = product(hidden, down, job.mlp.down.bias);
  for (size_t n = 0; n < y.size() && job.residual.data != nullptr; ++n)
    y[n] += job.residual[row][n];
  return y;
}

// A token's queries, keys and values.
inline Row qkv(const QkvJob& job, Matrix<const float> weights, size_t token) {
  Row y = product(normalised(row_of(job.x, token), job.norm), weights, job.qkv.bias);
  const size_t half = job.qkv.heads.size / 2;
  for (size_t index = 0; index < job.qkv.heads.queries + job.qkv.heads.keys; ++index) {
    const std::span head(&y[index * job.qkv.heads.size], job.qkv.heads.size);
    normalise(head, index < job.qkv.heads.queries ? job.qkv.query_norm : job.qkv.key_norm);
    for (size_t i = 0; i < half && job.qkv.rotary.data != nullptr; ++i) {
      const double cosine = job.qkv.rotary[token][i];
      const double sine = job.qkv.rotary[token][half + i];
      const double first = head[i];
      head[i] = first * cosine - head[half + i] * sine;
      head[half + i] = first * sine + head[half + i] * cosine;
    }
  }
  return y;
}

inline double score(const AttentionSpec& spec, size_t head, const float* q, const float* key,
                    int64_t distance) {
  const size_t size = spec.heads.size;
  const auto dot = [=](const float* a, const float* b) {
    return std::inner_product(a, a + size, b, 0.0, std::plus(), std::multiplies<double>());
  };
  const auto& [buckets, bias, keys, queries] = spec.relative;
  if (buckets.empty()) return dot(q, key) * spec.scale;
  const int64_t reach = std::ssize(buckets) / 2;
  const int64_t bucket = buckets[reach + std::clamp(distance, -reach, reach)];
  return (dot(q, key) + (keys.data != nullptr ? dot(q, keys[bucket] + head * size) : 0) +
          (queries.data != nullptr ? dot(key, queries[bucket] + head * size) : 0)) *
             spec.scale +
         (bias.data != nullptr ? bias[bucket][head] : 0);
}

// The keys and values that went into the pages of each cached start.
using Starts = std::span<const Matrix<const float>>;

// Calls visit(column, keys and values) for each token that `row` of job.kv may see, but for a
// window.
void for_each_key(const AttentionJob& job, Starts starts, int64_t row, const auto& visit) {
  const Plan& plan = job.plan;
  const auto attended = static_cast<int64_t>(job.kv.rows - plan.padding);
  if (row >= attended) row = job.attention.padding_sees_keys ? plan.parents[row] : -1;
  while (!plan.causal && row >= 0 && row + 1 < attended && plan.parents[row + 1] >= 0) ++row;
  for (; row >= 0; row = plan.parents[row]) visit(plan.columns[row], job.kv[row]);
  for (int32_t column = 0; row < -1 && column < plan.starts[-2 - row].tokens; ++column)
    visit(column, starts[-2 - row][column]);
}

// Zeros for a query that sees no key.
inline Row attention(const AttentionJob& job, Starts starts, size_t row) {
  const AttentionSpec& spec = job.attention;
  const size_t size = spec.heads.size;
  const int64_t own = job.query_rows != nullptr ? job.query_rows[row] : static_cast<int64_t>(row);
  Row y(job.q.columns);
  for (size_t head = 0; head < spec.heads.queries; ++head) {
    const float* q = job.q[row] + head * size;
    const size_t kv_head = head / (spec.heads.queries / spec.heads.keys);
    double total = 0;
    for_each_key(job, starts, own, [&](int64_t column, const float* token) {
      const int64_t distance = column - job.plan.columns[own];
      if (spec.window > 0 && static_cast<size_t>(std::abs(distance)) >= spec.window) return;
      const float* value = token + (spec.heads.keys + kv_head) * size;
      const double weight = std::exp(score(spec, head, q, token + kv_head * size, distance));
      total += weight;
      for (size_t i = 0; i < size; ++i) y[head * size + i] += weight * value[i];
    });
    for (size_t i = 0; i < size && total > 0; ++i) y[head * size + i] /= total;
  }
  return y;
}

}  // namespace amx::check::reference
