// The `plan` tensor, from PackTokens to the mixers: a header, the five lists of a PagePlan, the
// padding if any is computed, each token's parent, and each one's column.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/plan.h"

namespace amx {

struct PlanTensor : Plan {
  bool uses_prefix = false;  // The pages are those of the session's own cache, and not its owner's.

  size_t size() const;
  void write(int32_t* out) const;

  // Any graph can supply the tensor, so nothing in it is taken on trust.
  static PlanTensor read(std::span<const int32_t> tensor, size_t tokens);
  void check_pages(size_t count) const;
  void check_states(size_t count) const;
};

}  // namespace amx
