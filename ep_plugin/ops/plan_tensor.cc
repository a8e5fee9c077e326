#include "ops/plan_tensor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cache/token_plan.h"
#include "kernels/error.h"
#include "kernels/kv_pages.h"

namespace amx {
namespace {

constexpr size_t kHeaderSize = 8;
constexpr size_t kPaddingHeaderSize = 2;  // its tokens, and the width of `places`
constexpr const char* kDamaged = "the plan is damaged";

template <class T>
std::span<const int32_t> as_integers(std::span<const T> list) {
  return {reinterpret_cast<const int32_t*>(list.data()), list.size_bytes() / sizeof(int32_t)};
}

std::span<const int32_t> flat(Matrix<const int32_t> places) {
  return {places.data, places.rows * places.columns};
}

auto page_lists_of(const PlanTensor& plan) {
  return std::array{as_integers(plan.starts), plan.block_table, as_integers(plan.stores),
                    as_integers(plan.copies), as_integers(plan.state_stores)};
}

// Cuts a list off the front of `rest`.
template <class T>
std::span<const T> take(std::span<const int32_t>& rest, int32_t count) {
  require(count >= 0 && count * sizeof(T) <= rest.size_bytes(), kDamaged);
  const std::span list(reinterpret_cast<const T*>(rest.data()), count);
  rest = rest.subspan(as_integers(list).size());
  return list;
}

bool is_below(int32_t index, size_t end) { return index >= 0 && static_cast<size_t>(index) < end; }

bool follows_its_parent(const PlanTensor& plan, size_t token) {
  const int32_t parent = plan.parents[token];
  const size_t attended = plan.parents.size() - plan.padding;
  if (token >= attended) {
    return (parent == kNoParent || is_below(parent, attended)) &&
           plan.columns[token] > -kMaxPosition && plan.columns[token] < kMaxPosition;
  }
  int32_t parent_column = -1;
  if (parent >= 0) {
    if (plan.causal ? !is_below(parent, token) : parent + size_t{1} != token) return false;
    parent_column = plan.columns[parent];
  } else if (parent != kNoParent) {
    if (!plan.causal || start_of_parent(parent) >= plan.starts.size()) return false;
    parent_column = plan.starts[start_of_parent(parent)].tokens - 1;
  }
  return plan.columns[token] > parent_column && plan.columns[token] < kMaxPosition;
}

}  // namespace

size_t PlanTensor::size() const {
  size_t size = kHeaderSize + parents.size() + columns.size();
  for (const auto list : page_lists_of(*this)) size += list.size();
  return padding > 0 ? size + kPaddingHeaderSize + flat(places).size() : size;
}

void PlanTensor::write(int32_t* out) const {
  for (const bool value : {uses_prefix, cacheable, causal}) *out++ = value;
  for (const size_t count :
       {starts.size(), block_table.size(), stores.size(), copies.size(), state_stores.size()})
    *out++ = static_cast<int32_t>(count);
  for (const auto list : page_lists_of(*this)) out = std::ranges::copy(list, out).out;
  if (padding > 0) {
    for (const size_t count : {padding, places.columns}) *out++ = static_cast<int32_t>(count);
  }
  for (const auto list : {flat(places), parents, columns}) out = std::ranges::copy(list, out).out;
}

PlanTensor PlanTensor::read(std::span<const int32_t> tensor, size_t tokens) {
  require(tensor.size() >= kHeaderSize, "the plan is not one for ", tokens, " tokens");
  std::span<const int32_t> rest = tensor.subspan(kHeaderSize);
  PlanTensor plan;
  plan.uses_prefix = tensor[0] != 0;
  plan.causal = tensor[2] != 0;
  plan.starts = take<CachedStart>(rest, tensor[3]);
  plan.block_table = take<int32_t>(rest, tensor[4]);
  plan.stores = take<TokenStore>(rest, tensor[5]);
  plan.copies = take<PageCopy>(rest, tensor[6]);
  plan.state_stores = take<StateStore>(rest, tensor[7]);
  plan.cacheable = tensor[1] != 0;
  require(plan.cacheable ? plan.causal : plan.starts.empty() && plan.stores.empty(), kDamaged);
  if (rest.size() > 2 * tokens + kPaddingHeaderSize && rest[0] > 0 && rest[1] > 0) {
    const auto width = static_cast<size_t>(rest[1]);
    plan.padding = rest[0];
    rest = rest.subspan(kPaddingHeaderSize);
    plan.places = {rest.data(), (rest.size() - 2 * tokens) / width, width};
    rest = rest.subspan(flat(plan.places).size());
  }
  require(rest.size() == 2 * tokens && plan.padding <= tokens, "the plan is not one for ", tokens,
          " tokens");
  plan.parents = rest.first(tokens);
  plan.columns = rest.last(tokens);

  for (const auto& [length, first_entry, state] : plan.starts) {
    require(length > 0 && first_entry >= 0 &&
                first_entry + pages_for(length) <= plan.block_table.size(),
            kDamaged);
  }
  for (size_t token = 0; token < tokens; ++token)
    require(follows_its_parent(plan, token), kDamaged);
  for (const int32_t token : flat(plan.places)) require(is_below(token, tokens), kDamaged);
  require(plan.places_of_padding().size() == plan.padding, kDamaged);
  return plan;
}

void PlanTensor::check_pages(size_t count) const {
  for (const int32_t page : block_table) require(is_below(page, count), kDamaged);
  for (const auto& [token, page] : stores)
    require(is_below(token, tokens() - padding) && is_below(page, count), kDamaged);
  for (const auto& [from, to, end] : copies)
    require(is_below(from, count) && is_below(to, count) && end >= 0, kDamaged);
}

void PlanTensor::check_states(size_t count) const {
  require(causal, "the plan is not causal, and a recurrent mixer needs it to be");
  for (const CachedStart& start : starts) require(is_below(start.state, count), kDamaged);
  for (const auto& [token, state, first_slot] : state_stores) {
    require(is_below(token, tokens() - padding) && is_below(state, count) && first_slot >= 0,
            kDamaged);
  }
  // A hole in a mask is computed like so many tokens of zeros.
  size_t holes = 0;
  for (size_t token = 0; token < tokens() - padding; ++token) {
    const int32_t parent = parents[token];
    int32_t next = 0;
    if (parent != kNoParent)
      next = parent >= 0 ? columns[parent] + 1 : starts[start_of_parent(parent)].tokens;
    holes += columns[token] - next;
  }
  require(holes <= kMaxRunTokens, "the plan has holes of more than ", kMaxRunTokens,
          " places in its mask, the limit for one run of a recurrent mixer");
}

}  // namespace amx
