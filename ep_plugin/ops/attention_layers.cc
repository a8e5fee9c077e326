#include "ops/attention_layers.h"

#include <utility>

#include "kernels/key_path.h"

namespace amx {

AttentionLayers::AttentionLayers(const Attributes& attributes, std::vector<size_t> windows)
    : spec_{.heads = attributes.heads(),
            .scale = attributes.magnitude("scale"),
            .padding_sees_keys = attributes.flag("padding_sees_keys", true),
            .keyless = attributes.choice<Keyless>("keyless", {"zeros", "mean", "softmax"})
                           .value_or(Keyless::kZeros)},
      windows_(std::move(windows)),
      knows_padding_(attributes.find<int64_t>("padding_sees_keys").has_value()),
      knows_keyless_(attributes.find<std::string>("keyless").has_value()),
      share_(attributes, spec_.heads, count()) {}

AttentionSpec AttentionLayers::spec(size_t layer, const RelativePositions& relative,
                                    const PlanTensor& plan,
                                    std::span<const int64_t> query_rows) const {
  AttentionSpec spec = spec_;
  spec.window = windows_[layer];
  spec.relative = relative;
  spec.pages = share_.pages(layer, plan);
  if (layer == 0) plan.check_pages(spec.pages.count);
  require(relative.queries.data == nullptr || plan.starts.empty(),
          "bucket_queries cannot meet cached keys");

  constexpr const char* kUnknownPadding =
      "the model pools a place that is not attended, and what its mask does there is not known: "
      "pad on the other side";
  require(plan.padding == 0 || knows_padding_, kUnknownPadding);
  if (plan.padding > 0 && !knows_keyless_) {
    const QueryTokens queries{query_rows.data(),
                              query_rows.data() != nullptr ? query_rows.size() : plan.tokens()};
    for (size_t i = 0; i < queries.count; ++i)
      require(sees_a_key(plan, spec, queries[i]), kUnknownPadding);
  }
  return spec;
}

}  // namespace amx
