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
  if (norm.gain == nullptr) return;
  const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + norm.epsilon);
  for (size_t k = 0; k < x.size(); ++k) x[k] *= norm.gain[k] / rms;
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
  Row y = product(row_of(job.x, row), weights, job.bias);
  for (size_t n = 0; n < y.size(); ++n) {
    y[n] =
        activate(job.activation, y[n]) + (job.residual.data != nullptr ? job.residual[row][n] : 0);
  }
  return y;
}

inline Row mlp(const MlpJob& job, Matrix<const float> up, Matrix<const float> down, size_t row) {
  const Row first = product(normalised(row_of(job.x, row), job.norm), up, job.up_bias);
  Row hidden(down.columns);
  for (size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] = activate(job.activation, first[i]) * (job.up.gated ? first[hidden.size() + i] : 1);
  }
  Row y = product(hidden, down, job.down_bias);
  for (size_t n = 0; n < y.size() && job.residual.data != nullptr; ++n)
    y[n] += job.residual[row][n];
  return y;
}

inline Row layer_norm(const LayerNormJob& job, size_t row) {
  Row y = row_of(job.x, row);
  const double mean = std::reduce(y.begin(), y.end()) / static_cast<double>(y.size());
  for (double& value : y) value -= mean;
  normalise(y, job.norm);
  for (size_t k = 0; k < y.size() && job.bias != nullptr; ++k) y[k] += job.bias[k];
  return y;
}

// A token's queries, keys and values.
inline Row qkv(const QkvJob& job, Matrix<const float> weights, size_t token) {
  Row y = product(normalised(row_of(job.x, token), job.norm), weights, job.bias);
  const size_t half = job.heads.size / 2;
  for (size_t index = 0; index < job.heads.queries + job.heads.keys; ++index) {
    const std::span head(&y[index * job.heads.size], job.heads.size);
    normalise(head, index < job.heads.queries ? job.query_norm : job.key_norm);
    for (size_t i = 0; i < half && job.rotary.data != nullptr; ++i) {
      const double cosine = job.rotary[token][i];
      const double sine = job.rotary[token][half + i];
      const double first = head[i];
      head[i] = first * cosine - head[half + i] * sine;
      head[half + i] = first * sine + head[half + i] * cosine;
    }
  }
  return y;
}

inline double score(const AttentionJob& job, size_t head, const float* q, const float* key,
                    int64_t distance) {
  const size_t size = job.heads.size;
  const auto dot = [=](const float* a, const float* b) {
    return std::inner_product(a, a + size, b, 0.0, std::plus(), std::multiplies<double>());
  };
  const auto& [buckets, bias, keys, queries] = job.relative;
  if (buckets.empty()) return dot(q, key) * job.scale;
  const int64_t reach = std::ssize(buckets) / 2;
  const int64_t bucket = buckets[reach + std::clamp(distance, -reach, reach)];
  return (dot(q, key) + (keys.data != nullptr ? dot(q, keys[bucket] + head * size) : 0) +
          (queries.data != nullptr ? dot(key, queries[bucket] + head * size) : 0)) *
             job.scale +
         (bias.data != nullptr ? bias[bucket][head] : 0);
}

// Calls visit(column, head) for each token that `row` of job.kv may see, but for a window.
// head(index) gives one of the token's key heads or value heads.
void for_each_key(const AttentionJob& job, int64_t row, const auto& visit) {
  const size_t size = job.heads.size;
  const auto attended = static_cast<int64_t>(job.kv.rows - job.padding);
  if (row >= attended) row = job.padding_sees_keys ? job.parents[row] : -1;
  while (!job.causal && row >= 0 && row + 1 < attended && job.parents[row + 1] >= 0) ++row;
  for (; row >= 0; row = job.parents[row])
    visit(job.columns[row], [&](size_t head) -> const float* { return job.kv[row] + head * size; });
  if (row == -1) return;
  const CachedStart start = job.starts[-2 - row];
  for (int32_t column = 0; column < start.tokens; ++column) {
    const float* page = job.pages.data + job.block_table[start.first_entry + column / kPageTokens] *
                                             job.pages.stride;
    visit(column,
          [&](size_t head) { return page + (head * kPageTokens + column % kPageTokens) * size; });
  }
}

// NaN for a query that sees no key.
inline Row attention(const AttentionJob& job, size_t row) {
  const size_t size = job.heads.size;
  const int64_t own = job.query_rows != nullptr ? job.query_rows[row] : static_cast<int64_t>(row);
  Row y(job.q.columns);
  for (size_t head = 0; head < job.heads.queries; ++head) {
    const float* q = job.q[row] + head * size;
    const size_t kv_head = head / (job.heads.queries / job.heads.keys);
    double total = 0;
    for_each_key(job, own, [&](int64_t column, const auto& token) {
      const int64_t distance = column - job.columns[own];
      if (job.window > 0 && static_cast<size_t>(std::abs(distance)) >= job.window) return;
      const float* value = token(job.heads.keys + kv_head);
      const double weight = std::exp(score(job, head, q, token(kv_head), distance));
      total += weight;
      for (size_t i = 0; i < size; ++i) y[head * size + i] += weight * value[i];
    });
    for (size_t i = 0; i < size; ++i) y[head * size + i] /= total;
  }
  return y;
}

}  // namespace amx::check::reference
