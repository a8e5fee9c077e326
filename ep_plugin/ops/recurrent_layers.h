// The recurrent mixers of one node's layers: what its attributes say, and its share of the caches.
#pragma once

#include <optional>

#include "ops/cache_share.h"

namespace amx {

enum class Recurrence : uint8_t { kShortConvolution, kGatedDeltaRule };

class RecurrentLayers {
 public:
  RecurrentLayers(const Attributes& attributes, Recurrence kind, size_t count)
      : shape_(read_shape(attributes, kind)),
        epsilon_(attributes.epsilon()),
        share_(attributes, shape_, count) {}

  // Throws unless the layer can follow the plan. A delta rule's rates, step_bias and gain are the
  // inputs after `taps`.
  RecurrenceSpec spec(size_t layer, const Call& call, size_t taps, const PlanTensor& plan) const {
    RecurrenceSpec spec{.shape = shape_,
                        .taps = call.matrix(taps, shape_.taps, shape_.channels),
                        .states = share_.states(layer, plan)};
    for (size_t input = taps; input < taps + (shape_.is_delta_rule() ? 4 : 1); ++input)
      require(call.has(input), call.name(input), " is missing");
    if (shape_.is_delta_rule()) {
      spec.rates = call.vector(taps + 1, shape_.value_heads).data();
      spec.step_bias = call.vector(taps + 2, shape_.value_heads).data();
      spec.norm = call.norm(taps + 3, shape_.value_size, epsilon_);
    }
    if (layer == 0) plan.check_states(spec.states.count);
    return spec;
  }

  // Calls run(plan).
  void follow(const PlanTensor& plan, const auto& run) const {
    share_.follow(plan, &Plan::state_stores, run);
  }

 private:
  static RecurrenceShape read_shape(const Attributes& attributes, Recurrence kind) {
    const auto size = [&](const char* name, size_t most = size_t{1} << 16) {
      const size_t value = attributes.count(name);
      require(value <= most, "attribute ", name, " is ", value, ", outside 1 to ", most);
      return value;
    };
    const size_t taps = size("kernel_size", kMostTaps);
    if (kind == Recurrence::kShortConvolution) return {taps, size("channels")};
    const auto shape = RecurrenceShape::of_delta_rule(taps, size("key_heads"), size("value_heads"),
                                                      size("key_dim"), size("value_dim"));
    require(shape.value_heads % shape.key_heads == 0, "value_heads (", shape.value_heads,
            ") must be a multiple of key_heads (", shape.key_heads, ")");
    return shape;
  }

  RecurrenceShape shape_;
  std::optional<float> epsilon_;
  CacheShare share_;
};

}  // namespace amx
