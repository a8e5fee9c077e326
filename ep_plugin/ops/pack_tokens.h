#pragma once

#include <algorithm>
#include <string>

#include "cache/token_plan.h"
#include "ops/cache_api.h"
#include "ops/operator.h"
#include "ops/plan_tensor.h"

namespace amx {

class PackTokens {
 public:
  static constexpr const char* kName = "PackTokens";
  enum Input : uint8_t { kIds, kMask, kPositionIds, kLogitsMask };
  enum Output : uint8_t { kTokens, kPositions, kPlan, kRows, kCells };
  static constexpr Port kInputs[] = {{"input_ids", kInt64},
                                     {"attention_mask", kInt64},
                                     {"position_ids", kInt64, kOptional},
                                     {"logits_mask", kInt64, kOptional}};
  static constexpr Port kOutputs[] = {{"tokens", kInt64},
                                      {"positions", kInt64},
                                      {"plan", kInt32},
                                      {"rows", kInt64},
                                      {"cells", kInt64, kOptional}};
  static constexpr Attribute kAttributes[] = {{"vocab_size", AttributeType::kInt},
                                              {"max_length", AttributeType::kInt},
                                              {"pooling", AttributeType::kString},
                                              {"pad_id", AttributeType::kInt, kOptional},
                                              {"prefix", AttributeType::kInts, kOptional},
                                              {"causal", AttributeType::kInt, kOptional},
                                              {"share", AttributeType::kInt, kOptional},
                                              {"shows_padding", AttributeType::kInt, kOptional},
                                              {"pooled_place", AttributeType::kString, kOptional}};

  explicit PackTokens(const Attributes& attributes)
      : rules_(read_rules(attributes)),
        prefix_(read_prefix(attributes, rules_)),
        cache_(attributes.cache()),
        session_(attributes.session()) {
    session_->prefix_cache()->add_planner(rules_, prefix_.size());
    if (cache_) cache_->add_planner(rules_);
  }

  void compute(const Call& call) const {
    require(call.has(kLogitsMask) == (rules_.pooling == Pooling::kMarked),
            "logits_mask and the pooling 'marked' need each other");
    Batch batch = read_batch(call);
    if (const std::span scoped = scoped_ids(cache_.get()); !scoped.empty()) {
      require(scoped.size() == batch.ids.rows * batch.ids.columns,
              "the scopes do not fit input_ids");
      batch.ids.data = scoped.data();
    }
    std::vector<RowStart> starts = find_row_starts(batch, rules_);
    PagePlan pages;
    TokenPlan plan;
    bool uses_prefix = false;
    if (std::ranges::any_of(starts, &RowStart::computes_padding)) {
      plan = plan_tokens(batch, rules_, starts);  // Padding may need every place of its row.
    } else if (KvCache::Run* run = cached_run()) {
      run->read(starts, pages);
      plan = plan_tokens(batch, rules_, starts);
      run->write(starts, plan, prefix_, pages);
    } else {
      uses_prefix = !prefix_.empty();
      std::span<const int64_t> to_store;
      if (uses_prefix) to_store = session_->prefix_cache()->read_prefix(prefix_, starts, pages);
      plan = plan_tokens(batch, rules_, starts, to_store);
    }
    const size_t width = batch.ids.columns;
    const PlanTensor tensor{{.parents = plan.parents,
                             .columns = plan.columns,
                             .causal = rules_.causal,
                             .padding = plan.padding,
                             .places = {plan.places.data(), plan.places.size() / width, width},
                             .cacheable = rules_.can_reuse(),
                             .starts = pages.starts,
                             .block_table = pages.block_table,
                             .stores = pages.stores,
                             .copies = pages.copies,
                             .state_stores = pages.state_stores},
                            uses_prefix};

    std::ranges::copy(plan.ids, call.output<int64_t>(kTokens, {plan.ids.size()}));
    std::ranges::copy(plan.positions, call.output<int64_t>(kPositions, {plan.ids.size()}));
    tensor.write(call.output<int32_t>(kPlan, {tensor.size()}));
    std::ranges::copy(plan.rows,
                      rules_.pooling == Pooling::kNone
                          ? call.output<int64_t>(kRows, {batch.ids.rows, batch.ids.columns})
                          : call.output<int64_t>(kRows, {plan.rows.size()}));
    if (call.wants(kCells)) {
      require(!rules_.share, "a shared token has no one cell: the output cells needs share = 0");
      std::ranges::copy(plan.cells, call.output<int64_t>(kCells, {plan.cells.size()}));
    }
  }

 private:
  static PlanRules read_rules(const Attributes& attributes) {
    const auto pooling =
        attributes.choice<Pooling>("pooling", {"first", "last", "last_not_pad", "marked", "none"});
    if (!pooling) throw std::invalid_argument("attribute pooling is missing, or of another type");
    const auto place = attributes.choice<Place>(
        "pooled_place", {"none", "first", "last", "last_not_pad", "counted"});
    PlanRules rules{.vocab_size = static_cast<int64_t>(attributes.count("vocab_size")),
                    .max_length = attributes.count("max_length"),
                    .pooling = *pooling,
                    .pooled_place = place.value_or(Place::kNone),
                    .shows_padding = attributes.flag("shows_padding", false),
                    .skips_padding = attributes.session_flag("ep.amx.skip_padding"),
                    .pad_id = attributes.find<int64_t>("pad_id"),
                    .causal = attributes.flag("causal", true)};
    rules.share = attributes.flag("share", rules.causal);
    require(rules.causal || !rules.share, "rows can share tokens only under a causal mask");
    // In any other session, a large id is the caller's mistake.
    rules.scoped = attributes.cache() != nullptr && rules.vocab_size <= 1 << kTokenBits;
    if (rules.pooling == Pooling::kLastNotPad || rules.pooled_place == Place::kLastNotPad)
      rules.pad_id = attributes.get<int64_t>("pad_id");
    require(!rules.shows_padding || rules.pooling == Pooling::kNone,
            "shows_padding needs the pooling 'none'");
    require(rules.pooled_place == Place::kNone || rules.pooling != Pooling::kMarked,
            "the pooling 'marked' takes no pooled_place");
    return rules;
  }

  static std::vector<int64_t> read_prefix(const Attributes& attributes, const PlanRules& rules) {
    auto ids = attributes.find<std::vector<int64_t>>("prefix").value_or(std::vector<int64_t>());
    if (ids.empty()) return ids;
    require(rules.share, "a prefix needs rows that share tokens");
    require(rules.pooling != Pooling::kNone, "a prefix needs pooling");
    require(ids.size() <= std::min(rules.max_length, kMaxRunTokens),
            "the prefix is longer than max_length");
    for (const int64_t id : ids) {
      require(id >= 0 && id < rules.vocab_size, "the prefix holds ", id,
              ", outside the vocabulary of ", rules.vocab_size);
    }
    return ids;
  }

  // A cache that is too small for the fixed prefix would be worse than none.
  KvCache::Run* cached_run() const {
    KvCache::Run* run = current_run(cache_.get());
    return run != nullptr && cache_->stats().capacity >= prefix_.size() ? run : nullptr;
  }

  static Batch read_batch(const Call& call) {
    const auto ids = call.matrix<int64_t>(kIds);
    require(ids.rows > 0 && ids.columns > 0, "input_ids is empty: its shape is [", ids.rows, ", ",
            ids.columns, "]");
    Batch batch{ids, call.matrix<int64_t>(kMask, ids.rows, ids.columns),
                call.matrix<int64_t>(kPositionIds, Call::kAny, ids.columns),
                call.matrix<int64_t>(kLogitsMask, ids.rows, ids.columns)};
    if (batch.positions.rows == 1) {
      batch.positions.stride = 0;  // One row serves all.
    } else {
      batch.positions = call.matrix<int64_t>(kPositionIds, ids.rows, ids.columns);
    }
    return batch;
  }

  PlanRules rules_;
  std::vector<int64_t> prefix_;
  std::shared_ptr<KvCache> cache_;
  std::shared_ptr<const SessionState> session_;
};

}  // namespace amx
