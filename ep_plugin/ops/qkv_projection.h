#pragma once

#include "ops/specs.h"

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
      : session_(attributes.session()),
        heads_(attributes.heads()),
        epsilon_(attributes.epsilon()) {}

  void compute(const Call& call) const {
    const auto x = call.matrix(kX, Call::kAny, call.weights(kWeights).inputs);
    const auto query_rows = call.row_indices(kQueryRows, x.rows);
    const size_t queries = call.has(kQueryRows) ? query_rows.size() : x.rows;
    session_->run(QkvJob{.x = x,
                         .norm = call.norm(kGain, x.columns, epsilon_),
                         .qkv = read_qkv(call, {kWeights, kBias, kQueryGain, kKeyGain, kRotary},
                                         heads_, x.rows, epsilon_),
                         .query_rows = query_rows.data(),
                         .q = call.output_matrix(0, queries, heads_.query_width()),
                         .kv = call.output_matrix(1, x.rows, heads_.kv_width())},
                  call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
  Heads heads_;
  std::optional<float> epsilon_;
};

}  // namespace amx
