// Cuts a run into groups of whole texts. No token attends to another group, so each can go through
// all the layers on its own, while its activations stay in one core's cache.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/plan.h"

namespace amx {

class TokenGroup {
 public:
  std::vector<int64_t> tokens;  // of the run, in its order

  // For each of the run's queries that lies in the group, if it picks any: its token in the group,
  // its token in the run, and its number.
  std::vector<int64_t> query_rows;
  std::vector<int64_t> query_tokens;
  std::vector<int64_t> query_numbers;

  // The run's plan for these tokens, without its copies.
  Plan plan(const Plan& whole) const;

 private:
  friend class Grouping;

  std::vector<int32_t> parents_;
  std::vector<int32_t> columns_;
  std::vector<int32_t> places_;
  std::vector<TokenStore> stores_;
  std::vector<StateStore> state_stores_;
  size_t padding_ = 0;
};

// Each group reads all the weights, which too few tokens do not repay.
struct GroupSizes {
  size_t least;
  size_t best;
  size_t most;  // Texts that are longer than this form one group together.
};

// The largest comes first. Where it can, it makes as many groups for each thread.
std::vector<TokenGroup> group_tokens(const Plan& plan, std::span<const int64_t> query_rows,
                                     const GroupSizes& sizes, size_t threads);

}  // namespace amx
