#pragma once

#include "ops/operator.h"

namespace amx {

class QkvProjection {
 public:
  static constexpr const char* kName = "QkvProjection";
  enum Input : uint8_t { kX, kGain, kWeights, kRotary, kBias, kQueryGain, kKeyGain, kQueryRows };
  static constexpr Port kInputs[] = {{"x"},
                                     {"gain"},
                                     {"weights", kPacked},
                                     {"rotary"},
                                     {"bias", kFloat, kOptional},
                                     {"q_gain", kFloat, kOptional},
                                     {"k_gain", kFloat, kOptional},
                                     {"query_rows", kInt64, kOptional}};
  static constexpr Port kOutputs[] = {{"q"}, {"kv"}};

  explicit QkvProjection(const Attributes& attributes)
      : machine_(attributes.machine()),
        heads_(attributes.heads()),
        epsilon_(attributes.magnitude("epsilon")) {}

  void compute(const Call& call) const {
    const PackedWeights weights = call.weights(kWeights);
    const size_t outputs = heads_.query_width() + heads_.kv_width();
    require(weights.outputs == outputs, "heads, kv_heads and head_dim call for ", outputs,
            " outputs, but the weights have ", weights.outputs);
    const auto x = call.matrix(kX, Call::kAny, weights.inputs);
    const auto query_rows = call.row_indices(kQueryRows, x.rows);
    const size_t queries = query_rows.empty() ? x.rows : query_rows.size();
    machine_.run(QkvJob{.x = x,
                        .norm = {call.vector(kGain, x.columns).data(), epsilon_},
                        .weights = weights,
                        .bias = call.vector(kBias, outputs).data(),
                        .heads = heads_,
                        .query_norm = {call.vector(kQueryGain, heads_.size).data(), epsilon_},
                        .key_norm = {call.vector(kKeyGain, heads_.size).data(), epsilon_},
                        .rotary = call.matrix(kRotary, x.rows, heads_.size),
                        .query_rows = query_rows.data(),
                        .q = call.output_matrix(0, queries, heads_.query_width()),
                        .kv = call.output_matrix(1, x.rows, heads_.kv_width())},
                 call.context());
  }

 private:
  Machine machine_;
  Heads heads_;
  float epsilon_;
};

}  // namespace amx
