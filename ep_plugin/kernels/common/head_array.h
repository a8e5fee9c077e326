// Queries, or keys and values, on their way from the projection to attention.
#pragma once

#include <numbers>

#include "kernels/common/encodings.h"
#include "kernels/kv_pages.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

// One head of one token. In bf16 it has zeros up to a whole step of channels.
struct HeadRow {
  const std::byte* data;
  bool is_bf16;

  const float* floats() const { return reinterpret_cast<const float*>(data); }

  float operator[](size_t channel) const {
    return is_bf16 ? hwy::F32FromBF16Mem(data + channel * sizeof(uint16_t)) : floats()[channel];
  }

  void copy_to(float* to, size_t size) const {
    if (!is_bf16) return void(std::copy_n(floats(), size, to));
    for (size_t channel = 0; channel < size; ++channel) to[channel] = (*this)[channel];
  }
};

// Scores are powers of two, and not of e. Queries in bf16 hold this factor; others do not.
inline float query_factor(const AttentionSpec& spec) {
  return spec.scale * std::numbers::log2e_v<float>;
}

struct HeadArray {
  std::byte* data = nullptr;
  size_t token_stride = 0;
  size_t head_stride = 0;
  bool is_bf16 = false;

  // As a graph's tensors have them, token by token. Whoever is given a constant one only reads it.
  static HeadArray of(Matrix<const float> tokens, size_t size) {
    return {reinterpret_cast<std::byte*>(const_cast<float*>(tokens.data)),
            tokens.stride * sizeof(float), size * sizeof(float)};
  }

  // Head by head, so that both the projection and attention meet them in long runs.
  static HeadArray take(Scratch& scratch, size_t tokens, size_t heads, size_t size, bool is_bf16) {
    const size_t row =
        is_bf16 ? PageLayout{size}.channels() * sizeof(uint16_t) : size * sizeof(float);
    const size_t head = spread_stride<std::byte>(tokens * row);
    return {scratch.take<std::byte>(heads * head), row, head, is_bf16};
  }

  std::byte* at(size_t token, size_t head) const {
    return data + token * token_stride + head * head_stride;
  }
  HeadRow row(size_t token, size_t head) const { return {at(token, head), is_bf16}; }
  // Whether a head's rows lie pages apart, where the hardware's prefetcher does not look.
  bool is_scattered() const { return token_stride > head_stride; }

  HeadArray from(size_t token) const { return {at(token, 0), token_stride, head_stride, is_bf16}; }
};

// Writes value(slot) for each of a head's channels.
template <bool kAnyNan, class Value>
inline void store_bf16_head(size_t size, const Value& value, std::byte* to) {
  for_each_pair(size, PageLayout{size}.channels(), value,
                [=](size_t i, Floats first, Floats second) {
                  store_bytes(round_to_bf16<kAnyNan>(first, second), to + i * sizeof(uint16_t));
                });
}

}  // namespace amx::AMX_BACKEND
