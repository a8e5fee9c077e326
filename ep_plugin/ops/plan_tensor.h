// The `plan` tensor, from PackTokens to Attention: this header, then each token's parent.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "kernels/error.h"

namespace amx {

struct PlanTensor {
  static constexpr size_t kHeaderSize = 3;

  int32_t prefix_id = 0;
  int32_t cached = 0;    // tokens that come before the first, from the prefix's cache
  int32_t to_cache = 0;  // first tokens that are the prefix, whose cache is still to be filled
  std::span<const int32_t> parents;

  size_t size() const { return kHeaderSize + parents.size(); }

  void write(int32_t* out) const {
    std::ranges::copy(parents, std::ranges::copy(std::array{prefix_id, cached, to_cache}, out).out);
  }

  // Any graph can supply the tensor, so nothing in it is taken on trust.
  static PlanTensor read(std::span<const int32_t> tensor, size_t tokens) {
    require(tensor.size() == kHeaderSize + tokens, "the plan is not one for ", tokens, " tokens");
    const PlanTensor plan{tensor[0], tensor[1], tensor[2], tensor.subspan(kHeaderSize)};
    require(plan.cached >= 0 && static_cast<size_t>(plan.to_cache) <= tokens,
            "the plan is damaged");
    int64_t token = plan.cached;
    for (const int32_t parent : plan.parents)
      require(parent >= -1 && parent < token++, "the plan is damaged");
    return plan;
  }
};

}  // namespace amx
