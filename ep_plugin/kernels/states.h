// The state of a recurrent mixer: a short convolution, or a gated delta rule after one.
//
// A row is taken in chunks, which count from its first token. A state stands for one chunk: it
// holds the delta rule's matrices from before that chunk, and the mixer's inputs from just before
// it up to some token in it. A row can so go on from any of those tokens, and gets the bits that it
// would get in one run.
#pragma once

#include "kernels/matrix.h"

namespace amx {

inline constexpr size_t kChunkTokens = 16;
inline constexpr size_t kMostTaps = 8;

constexpr size_t chunk_start(size_t column) { return round_down(column, kChunkTokens); }

// A token comes projected. For a short convolution that is B, C and x. For a delta rule it is the
// queries, keys and values, then each value head's strength and step, and last the gates.
struct RecurrenceShape {
  static constexpr size_t kWidestPanel = 64;

  size_t taps = 0;
  size_t channels = 0;  // that are convolved
  size_t key_heads = 0;
  size_t value_heads = 0;
  size_t key_size = 0;
  size_t value_size = 0;

  static constexpr RecurrenceShape of_delta_rule(size_t taps, size_t key_heads, size_t value_heads,
                                                 size_t key_size, size_t value_size) {
    const size_t channels = 2 * key_heads * key_size + value_heads * value_size;
    return {taps, channels, key_heads, value_heads, key_size, value_size};
  }

  constexpr bool is_delta_rule() const { return value_heads > 0; }
  constexpr size_t history() const { return taps - 1; }

  // For each token: what later tokens depend on, its results, and all that it comes with.
  constexpr size_t inputs() const { return channels + 2 * value_heads; }
  constexpr size_t outputs() const { return is_delta_rule() ? value_heads * value_size : channels; }
  constexpr size_t projected() const {
    return is_delta_rule() ? inputs() + outputs() : 3 * channels;
  }

  // One head's matrix lies in panels of columns, each as wide as its back end multiplies.
  constexpr size_t matrix_floats() const { return key_size * round_up(value_size, kWidestPanel); }
  constexpr size_t state_bytes() const {
    const size_t floats = value_heads * matrix_floats() + (history() + kChunkTokens) * inputs();
    return round_up(floats * sizeof(float), kCacheLine);
  }
};

// One layer's part of every state.
struct States {
  std::byte* data = nullptr;
  size_t count = 0;
  size_t stride = 0;  // from state to state

  float* matrix(const RecurrenceShape& shape, size_t state, size_t head) const {
    return reinterpret_cast<float*>(data + state * stride) + head * shape.matrix_floats();
  }
  // `slot` counts from the chunk's first token, and is negative before it.
  float* inputs(const RecurrenceShape& shape, size_t state, ptrdiff_t slot) const {
    return matrix(shape, state, shape.value_heads) + (shape.history() + slot) * shape.inputs();
  }
};

}  // namespace amx
