#pragma once

#include "ops/operator.h"
#include "ops/plan_tensor.h"
#include "ops/prefix_cache.h"

namespace amx {

class Attention {
 public:
  static constexpr const char* kName = "Attention";
  enum Input : uint8_t { kQ, kKv, kPlan, kQueryRows };
  static constexpr Port kInputs[] = {
      {"q"}, {"kv"}, {"plan", kInt32}, {"query_rows", kInt64, kOptional}};
  static constexpr Port kOutputs[] = {{"y"}};

  explicit Attention(const Attributes& attributes)
      : machine_(attributes.machine()),
        heads_(attributes.heads()),
        scale_(attributes.magnitude("scale")) {}

  void compute(const Call& call) const {
    const auto kv = call.matrix(kKv, Call::kAny, heads_.kv_width());
    const auto query_rows = call.row_indices(kQueryRows, kv.rows);
    const auto q =
        call.matrix(kQ, query_rows.empty() ? kv.rows : query_rows.size(), heads_.query_width());
    const PlanTensor plan = PlanTensor::read(call.vector<int32_t>(kPlan), kv.rows);
    if (plan.to_cache > 0)
      prefix_.fill(plan.prefix_id, {kv.data, static_cast<size_t>(plan.to_cache), kv.columns});
    machine_.run(
        AttentionJob{.q = q,
                     .cached_kv = plan.cached > 0 ? prefix_.read(plan.prefix_id, plan.cached)
                                                  : Matrix<const float>{},
                     .kv = kv,
                     .parents = plan.parents.data(),
                     .query_rows = query_rows.data(),
                     .heads = heads_,
                     .scale = scale_,
                     .out = call.output_matrix(0, q.rows, q.columns)},
        call.context());
  }

 private:
  Machine machine_;
  Heads heads_;
  float scale_;
  mutable PrefixCache prefix_;
};

}  // namespace amx
