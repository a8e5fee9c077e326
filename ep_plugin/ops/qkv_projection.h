#pragma once

#include "ops/operator.h"

namespace amx {

class QkvProjection {
 public:
  static constexpr const char* kName = "QkvProjection";
  enum Input : uint8_t { kX, kGain, kWeights, kRotary, kBias, kQueryGain, kKeyGain, kQueryRows };
  static constexpr Port kInputs[] = {{"x"},
                                     {"gain", kFloat, kOptional},
                                     {"weights", kPacked},
                                     {"rotary", kFloat, kOptional},
                                     {"bias", kFloat, kOptional},
                                     {"q_gain", kFloat, kOptional},
                                     {"k_gain", kFloat, kOptional},
                                     {"query_rows", kInt64, kOptional}};
  static constexpr Port kOutputs[] = {{"q"}, {"kv"}};
  static constexpr Attribute kAttributes[] = {kHeadsAttribute,
                                              kKvHeadsAttribute,
                                              kHeadDimAttribute,
                                              {"epsilon", AttributeType::kFloat, kOptional}};

  explicit QkvProjection(const Attributes& attributes)
      : machine_(attributes.machine()),
        heads_(attributes.heads()),
        epsilon_(attributes.epsilon()) {}

  void compute(const Call& call) const {
    require(heads_.size % 2 == 0 || !call.has(kRotary), "head_dim is ", heads_.size,
            ", and must be even for a rotary embedding");
    const PackedWeights weights = call.weights(kWeights);
    const size_t outputs = heads_.query_width() + heads_.kv_width();
    require(weights.outputs == outputs, "heads, kv_heads and head_dim call for ", outputs,
            " outputs, but the weights have ", weights.outputs);
    const auto x = call.matrix(kX, Call::kAny, weights.inputs);
    const auto query_rows = call.row_indices(kQueryRows, x.rows);
    const size_t queries = call.has(kQueryRows) ? query_rows.size() : x.rows;
    machine_->run(QkvJob{.x = x,
                         .norm = call.norm(kGain, x.columns, epsilon_),
                         .weights = weights,
                         .bias = call.vector(kBias, outputs).data(),
                         .heads = heads_,
                         .query_norm = call.norm(kQueryGain, heads_.size, epsilon_),
                         .key_norm = call.norm(kKeyGain, heads_.size, epsilon_),
                         .rotary = call.matrix(kRotary, x.rows, heads_.size),
                         .query_rows = query_rows.data(),
                         .q = call.output_matrix(0, queries, heads_.query_width()),
                         .kv = call.output_matrix(1, x.rows, heads_.kv_width())},
                  call.context());
  }

 private:
  std::shared_ptr<const Machine> machine_;
  Heads heads_;
  std::optional<float> epsilon_;
};

}  // namespace amx
