#pragma once

#include "ops/specs.h"

namespace amx {

class SparseHead {
 public:
  static constexpr const char* kName = "SparseHead";
  enum Input : uint8_t { kX, kRows, kWeights, kBias };
  static constexpr Port kInputs[] = {
      {"x"}, {"rows", kInt64}, {"weights", kPacked}, {"bias", kFloat, kOptional}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr Attribute kAttributes[] = {{"pooling", AttributeType::kString, kOptional},
                                              {"logarithms", AttributeType::kInt}};

  explicit SparseHead(const Attributes& attributes)
      : session_(attributes.session()),
        pooling_(attributes.choice<SparsePooling>("pooling", {"max", "sum"})
                     .value_or(SparsePooling::kMax)),
        logarithms_(attributes.count("logarithms")) {
    require(logarithms_ <= 2, "attribute logarithms is ", logarithms_, ", and must be 1 or 2");
  }

  void compute(const Call& call) const {
    const LinearSpec linear = read_linear(call, kWeights, kBias);
    const auto x = call.matrix(kX, Call::kAny, linear.weights.inputs);
    const auto rows = call.cell_rows(kRows, x.rows);
    session_->run(SparseHeadJob{.x = x,
                                .rows = rows,
                                .weights = linear.weights,
                                .bias = linear.bias,
                                .pooling = pooling_,
                                .logarithms = logarithms_,
                                .out = call.output_matrix(0, rows.rows, linear.weights.outputs)},
                  call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
  SparsePooling pooling_;
  size_t logarithms_;
};

}  // namespace amx
