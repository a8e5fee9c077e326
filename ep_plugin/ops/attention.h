#pragma once

#include "ops/attention_layers.h"
#include "ops/specs.h"

namespace amx {

class Attention {
 public:
  static constexpr const char* kName = "Attention";
  enum Input : uint8_t {
    kQ,
    kKv,
    kPlan,
    kQueryRows,
    kBuckets,
    kBucketBias,
    kBucketKeys,
    kBucketQueries
  };
  static constexpr Port kInputs[] = {{"q"},
                                     {"kv"},
                                     {"plan", kInt32},
                                     {"query_rows", kInt64, kOptional},
                                     {"buckets", kInt64, kOptional},
                                     {"bucket_bias", kFloat, kOptional},
                                     {"bucket_keys", kFloat, kOptional},
                                     {"bucket_queries", kFloat, kOptional}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr Attribute kAttributes[] = {kHeadsAttribute,
                                              kKvHeadsAttribute,
                                              kHeadDimAttribute,
                                              kScaleAttribute,
                                              {"window", AttributeType::kInt, kOptional},
                                              kPaddingAttribute,
                                              kKeylessAttribute};

  explicit Attention(const Attributes& attributes)
      : session_(attributes.session()),
        layer_(attributes, {attributes.find<int64_t>("window") ? attributes.count("window") : 0}) {}

  void compute(const Call& call) const {
    const Heads& heads = layer_.heads();
    const auto kv = call.matrix(kKv, Call::kAny, heads.kv_width());
    const auto query_rows = call.row_indices(kQueryRows, kv.rows);
    const auto q =
        call.matrix(kQ, call.has(kQueryRows) ? query_rows.size() : kv.rows, heads.query_width());
    const PlanTensor plan = PlanTensor::read(call.vector<int32_t>(kPlan), kv.rows);
    const AttentionSpec spec =
        layer_.spec(0, read_relative(call, kBuckets, heads), plan, query_rows);
    const auto out = call.output_matrix(0, q.rows, q.columns);
    layer_.follow(plan, [&](const Plan& followed) {
      session_->run(AttentionJob{q, kv, spec, followed, query_rows.data(), out}, call.context());
    });
  }

 private:
  std::shared_ptr<const SessionState> session_;
  AttentionLayers layer_;
};

}  // namespace amx
