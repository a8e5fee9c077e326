#pragma once

#include <algorithm>
#include <string>

#include "kernels/token_plan.h"
#include "ops/operator.h"
#include "ops/plan_tensor.h"
#include "ops/prefix_cache.h"

namespace amx {

class PackTokens {
 public:
  static constexpr const char* kName = "PackTokens";
  enum Input : uint8_t { kIds, kMask, kPositionIds };
  enum Output : uint8_t { kTokens, kPositions, kPlan, kRows };
  static constexpr Port kInputs[] = {
      {"input_ids", kInt64}, {"attention_mask", kInt64}, {"position_ids", kInt64, kOptional}};
  static constexpr Port kOutputs[] = {
      {"tokens", kInt64}, {"positions", kInt64}, {"plan", kInt32}, {"rows", kInt64}};

  explicit PackTokens(const Attributes& attributes)
      : rules_(read_rules(attributes)),
        prefix_(rules_.prefix.empty() ? 0 : attributes.count("layers")) {}

  void compute(const Call& call) const {
    const Batch batch = read_batch(call);
    const TokenPlan plan = plan_tokens(batch, rules_, prefix_.complete());
    const PlanTensor tensor{prefix_.id(), static_cast<int32_t>(plan.cached),
                            static_cast<int32_t>(rules_.prefix.size() - plan.cached), plan.parents};

    std::ranges::copy(plan.ids, call.output<int64_t>(kTokens, {plan.ids.size()}));
    std::ranges::copy(plan.positions, call.output<int64_t>(kPositions, {plan.ids.size()}));
    tensor.write(call.output<int32_t>(kPlan, {tensor.size()}));
    std::ranges::copy(plan.rows,
                      rules_.pooling == Pooling::kNone
                          ? call.output<int64_t>(kRows, {batch.ids.rows, batch.ids.columns})
                          : call.output<int64_t>(kRows, {batch.ids.rows}));
  }

 private:
  static Pooling parse_pooling(const std::string& name) {
    if (name == "last") return Pooling::kLast;
    if (name == "last_not_pad") return Pooling::kLastNotPad;
    require(name == "none", "pooling must be last, last_not_pad or none, not '", name, "'");
    return Pooling::kNone;
  }

  static PlanRules read_rules(const Attributes& attributes) {
    PlanRules rules{
        .vocab_size = static_cast<int64_t>(attributes.count("vocab_size")),
        .max_length = attributes.count("max_length"),
        .pooling = parse_pooling(attributes.get<std::string>("pooling")),
        .prefix = attributes.find<std::vector<int64_t>>("prefix").value_or(std::vector<int64_t>())};
    if (rules.pooling == Pooling::kLastNotPad) rules.pad_id = attributes.get<int64_t>("pad_id");
    require(rules.prefix.empty() || rules.pooling != Pooling::kNone, "a prefix needs pooling");
    require(rules.prefix.size() <= std::min(rules.max_length, kMaxRunTokens),
            "the prefix is longer than max_length");
    for (const int64_t id : rules.prefix) {
      require(id >= 0 && id < rules.vocab_size, "the prefix holds ", id,
              ", outside the vocabulary of ", rules.vocab_size);
    }
    return rules;
  }

  static Batch read_batch(const Call& call) {
    const auto ids = call.matrix<int64_t>(kIds);
    require(ids.rows > 0 && ids.columns > 0, "input_ids is empty: its shape is [", ids.rows, ", ",
            ids.columns, "]");
    Batch batch{ids, call.matrix<int64_t>(kMask, ids.rows, ids.columns),
                call.matrix<int64_t>(kPositionIds, Call::kAny, ids.columns)};
    if (batch.positions.rows == 1) {
      batch.positions.stride = 0;  // One row serves all.
    } else {
      batch.positions = call.matrix<int64_t>(kPositionIds, ids.rows, ids.columns);
    }
    return batch;
  }

  PlanRules rules_;
  PrefixProgress prefix_;
};

}  // namespace amx
