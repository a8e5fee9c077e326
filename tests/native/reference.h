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

inline Row gated_mlp(const GatedMlpJob& job, Matrix<const float> gate_up, Matrix<const float> down,
                     size_t row) {
  const Row both = product(normalised(row_of(job.x, row), job.norm), gate_up);
  Row hidden(down.columns);
  for (size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] = activate(Activation::kSilu, both[i]) * both[hidden.size() + i];
  }
  return product(hidden, down, job.x[row]);
}

// A token's queries, keys and values.
inline Row qkv(const QkvJob& job, Matrix<const float> weights, size_t token) {
  Row y = product(normalised(row_of(job.x, token), job.norm), weights, job.bias);
  const size_t half = job.heads.size / 2;
  for (size_t index = 0; index < job.heads.queries + job.heads.keys; ++index) {
    const std::span head(&y[index * job.heads.size], job.heads.size);
    normalise(head, index < job.heads.queries ? job.query_norm : job.key_norm);
    for (size_t i = 0; i < half; ++i) {
      const double cosine = job.rotary[token][i];
      const double sine = job.rotary[token][half + i];
      const double first = head[i];
      head[i] = first * cosine - head[half + i] * sine;
      head[half + i] = first * sine + head[half + i] * cosine;
    }
  }
  return y;
}

inline Row attention(const AttentionJob& job, size_t row) {
  const auto cached = static_cast<int64_t>(job.cached_kv.rows);
  const size_t size = job.heads.size;
  const int64_t own = job.query_rows != nullptr ? job.query_rows[row] : static_cast<int64_t>(row);
  Row y(job.q.columns);
  for (size_t head = 0; head < job.heads.queries; ++head) {
    const float* q = job.q[row] + head * size;
    const size_t offset = head / (job.heads.queries / job.heads.keys) * size;
    double total = 0;
    for (int64_t token = cached + own; token >= 0;
         token = token < cached ? token - 1 : job.parents[token - cached]) {
      const float* key = (token < cached ? job.cached_kv[token] : job.kv[token - cached]) + offset;
      const float* value = key + job.kv.columns / 2;
      const double weight = std::exp(std::inner_product(q, q + size, key, 0.0) * job.scale);
      total += weight;
      for (size_t i = 0; i < size; ++i) y[head * size + i] += weight * value[i];
    }
    for (size_t i = 0; i < size; ++i) y[head * size + i] /= total;
  }
  return y;
}

}  // namespace amx::check::reference
