// Reads the weights of a layer's parts from a node's inputs, for Layers and for the operator of
// each part alike. Each function takes the numbers of those inputs.
#pragma once

#include <utility>

#include "cache/token_plan.h"
#include "ops/operator.h"

namespace amx {

inline LinearSpec read_linear(const Call& call, size_t weights, size_t bias) {
  const PackedWeights packed = call.weights(weights);
  return {packed, call.vector(bias, packed.outputs).data()};
}

struct QkvInputs {
  size_t weights, bias, query_gain, key_gain, rotary;
};

inline QkvSpec read_qkv(const Call& call, const QkvInputs& inputs, const Heads& heads,
                        size_t tokens, std::optional<float> epsilon) {
  require(heads.size % 2 == 0 || !call.has(inputs.rotary), "head_dim is ", heads.size,
          ", and must be even for a rotary embedding");
  const PackedWeights weights = call.weights(inputs.weights);
  const size_t outputs = heads.query_width() + heads.kv_width();
  require(weights.outputs == outputs, "heads, kv_heads and head_dim call for ", outputs,
          " outputs, but the weights have ", weights.outputs);
  return {.weights = weights,
          .bias = call.vector(inputs.bias, outputs).data(),
          .heads = heads,
          .query_norm = call.norm(inputs.query_gain, heads.size, epsilon),
          .key_norm = call.norm(inputs.key_gain, heads.size, epsilon),
          .rotary = call.matrix(inputs.rotary, tokens, heads.size)};
}

// The three tables follow `buckets`.
inline RelativePositions read_relative(const Call& call, size_t buckets, const Heads& heads) {
  RelativePositions relative{.buckets = {},
                             .bias = call.matrix(buckets + 1, Call::kAny, heads.queries),
                             .keys = call.matrix(buckets + 2, Call::kAny, heads.query_width()),
                             .queries = call.matrix(buckets + 3, Call::kAny, heads.query_width())};
  for (size_t table = buckets + 1; table <= buckets + 3; ++table) {
    if (!call.has(table)) continue;
    relative.buckets = call.row_indices(buckets, call.matrix(table).rows);
    require(relative.buckets.size() % 2 == 1 &&
                std::cmp_less(relative.buckets.size(), 2 * kMaxPosition),
            call.name(table), " needs buckets, with one for each distance from -R to R");
    require(heads.keys == heads.queries, "buckets need as many kv_heads as heads");
  }
  require(call.has(buckets) != relative.buckets.empty(), "buckets have no table to look into");
  return relative;
}

inline void require_pair(const char* name, const PackedWeights& up, const PackedWeights& down) {
  require(down.inputs == up.outputs, name, " takes ", up.inputs, " channels to ", up.outputs,
          ", but down takes ", down.inputs, " to ", down.outputs);
  require(down.format == up.format, name, " and down are packed in different formats");
}

struct MlpInputs {
  size_t up, up_bias, down, down_bias;
};

inline MlpSpec read_mlp(const Call& call, const MlpInputs& inputs, Activation activation) {
  const PackedWeights up(std::as_bytes(call.vector<uint8_t>(inputs.up)));
  const LinearSpec down = read_linear(call, inputs.down, inputs.down_bias);
  require_pair("up", up, down.weights);
  return {{up, call.vector(inputs.up_bias, (up.gated ? 2 : 1) * up.outputs).data(), activation},
          down};
}

}  // namespace amx
