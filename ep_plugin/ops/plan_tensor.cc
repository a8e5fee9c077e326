#include "ops/plan_tensor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/error.h"
#include "kernels/token_plan.h"

namespace amx {
namespace {

constexpr size_t kHeaderSize = 7;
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
                    as_integers(plan.copies)};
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
  for (const int32_t value : {prefix_id, to_cache, int32_t{causal}}) *out++ = value;
  for (const size_t count : {starts.size(), block_table.size(), stores.size(), copies.size()})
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
  PlanTensor plan{.prefix_id = tensor[0],
                  .to_cache = tensor[1],
                  .causal = tensor[2] != 0,
                  .starts = take<CachedStart>(rest, tensor[3]),
                  .block_table = take<int32_t>(rest, tensor[4]),
                  .stores = take<TokenStore>(rest, tensor[5]),
                  .copies = take<PageCopy>(rest, tensor[6]),
                  .parents = {},
                  .columns = {}};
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

  require(is_below(plan.to_cache, tokens + 1), kDamaged);
  for (const auto& [length, first_entry] : plan.starts) {
    require(length > 0 && first_entry >= 0 &&
                first_entry + ceil_div(length, kPageTokens) <= plan.block_table.size(),
            kDamaged);
  }
  for (size_t token = 0; token < tokens; ++token)
    require(follows_its_parent(plan, token), kDamaged);
  return plan;
}

std::vector<size_t> PlanTensor::places_of_padding() const {
  const std::span<const int32_t> tokens = flat(places);
  const size_t attended = parents.size() - padding;
  std::vector<size_t> found;
  for (size_t place = 0; place < tokens.size(); ++place) {
    require(is_below(tokens[place], parents.size()), kDamaged);
    if (std::cmp_equal(tokens[place], attended + found.size())) found.push_back(place);
  }
  require(found.size() == padding, kDamaged);
  return found;
}

void PlanTensor::check_pages(size_t count) const {
  for (const int32_t page : block_table) require(is_below(page, count), kDamaged);
  for (const auto& [token, page, slot] : stores) {
    require(is_below(token, parents.size()) && is_below(page, count) && is_below(slot, kPageTokens),
            kDamaged);
  }
  for (const auto& [from, to, slots] : copies)
    require(is_below(from, count) && is_below(to, count) && is_below(slots, kPageTokens), kDamaged);
}

}  // namespace amx
