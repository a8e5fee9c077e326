#pragma once

#include <utility>

#include "kernels/kv_cache.h"
#include "ops/fixed_prefix.h"
#include "ops/keyless_queries.h"
#include "ops/operator.h"
#include "ops/plan_tensor.h"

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
                                              {"scale", AttributeType::kFloat},
                                              {"window", AttributeType::kInt, kOptional},
                                              {"padding_sees_keys", AttributeType::kInt, kOptional},
                                              {"keyless", AttributeType::kString, kOptional}};

  explicit Attention(const Attributes& attributes)
      : machine_(attributes.machine()),
        heads_(attributes.heads()),
        scale_(attributes.magnitude("scale")),
        window_(attributes.find<int64_t>("window") ? attributes.count("window") : 0),
        knows_padding_(attributes.find<int64_t>("padding_sees_keys").has_value()),
        padding_sees_keys_(attributes.flag("padding_sees_keys", true)),
        keyless_(attributes.choice<Keyless>("keyless", {"zeros", "mean", "softmax"})),
        cache_(attributes.cache()),
        layer_(cache_ ? cache_->add_layer(
                            heads_, machine_->isa().backend()->encoded_page_bytes(heads_.size))
                      : 0) {}

  void compute(const Call& call) const {
    const auto kv = call.matrix(kKv, Call::kAny, heads_.kv_width());
    const auto query_rows = call.row_indices(kQueryRows, kv.rows);
    const auto q =
        call.matrix(kQ, call.has(kQueryRows) ? query_rows.size() : kv.rows, heads_.query_width());
    const PlanTensor plan = PlanTensor::read(call.vector<int32_t>(kPlan), kv.rows);
    require(plan.padding == 0 || knows_padding_, kUnknownPadding);
    const AttentionJob job{.q = q,
                           .kv = kv,
                           .pages = update_pages(plan, kv, SessionExecutor(call.context())),
                           .starts = plan.starts.data(),
                           .block_table = plan.block_table.data(),
                           .parents = plan.parents.data(),
                           .columns = plan.columns.data(),
                           .query_rows = query_rows.data(),
                           .padding = plan.padding,
                           .padding_sees_keys = padding_sees_keys_,
                           .heads = heads_,
                           .scale = scale_,
                           .causal = plan.causal,
                           .window = window_,
                           .relative = read_relative(call),
                           .out = call.output_matrix(0, q.rows, q.columns)};
    machine_->run(job, call.context());
    if (const KeylessQueries queries(job, plan); !queries.empty()) {
      if (!keyless_) throw std::invalid_argument(kUnknownPadding);
      queries.answer(*keyless_, *machine_, call.context());
    }
  }

 private:
  static constexpr const char* kUnknownPadding =
      "the model pools a place that is not attended, and what its mask does there is not known: "
      "pad on the other side";

  // Keeps what the plan says, and returns the pages that its block table refers to.
  KvPages update_pages(const PlanTensor& plan, Matrix<const float> kv,
                       const Executor& executor) const {
    if (plan.to_cache > 0) {
      prefix_.fill(plan.prefix_id, {kv.data, static_cast<size_t>(plan.to_cache), kv.columns},
                   heads_.size, executor);
    }
    KvPages pages;
    if (plan.prefix_id != 0) {
      pages = prefix_.read(plan.prefix_id);
    } else if (cache_) {
      pages = cache_->layer(layer_);
    }
    plan.check_pages(pages.count);
    if (!plan.stores.empty()) write_pages(pages, kv, plan.stores, plan.copies, executor);
    return pages;
  }

  RelativePositions read_relative(const Call& call) const {
    RelativePositions relative{
        .buckets = {},
        .bias = call.matrix(kBucketBias, Call::kAny, heads_.queries),
        .keys = call.matrix(kBucketKeys, Call::kAny, heads_.query_width()),
        .queries = call.matrix(kBucketQueries, Call::kAny, heads_.query_width())};
    for (const Input table : {kBucketBias, kBucketKeys, kBucketQueries}) {
      if (!call.has(table)) continue;
      relative.buckets = call.row_indices(kBuckets, call.matrix(table).rows);
      require(relative.buckets.size() % 2 == 1 &&
                  std::cmp_less(relative.buckets.size(), 2 * kMaxPosition),
              kInputs[table].name, " needs buckets, with one for each distance from -R to R");
      require(heads_.keys == heads_.queries, "buckets need as many kv_heads as heads");
    }
    require(call.has(kBuckets) != relative.buckets.empty(), "buckets have no table to look into");
    return relative;
  }

  std::shared_ptr<const Machine> machine_;
  Heads heads_;
  float scale_;
  size_t window_;
  bool knows_padding_;
  bool padding_sees_keys_;
  std::optional<Keyless> keyless_;
  std::shared_ptr<KvCache> cache_;
  size_t layer_;
  mutable PrefixPages prefix_;
};

}  // namespace amx
