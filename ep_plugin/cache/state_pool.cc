#include "cache/state_pool.h"

#include <algorithm>
#include <tuple>

#include "cache/token_plan.h"
#include "kernels/states.h"

namespace amx {

size_t StatePool::State::shared_with(Ids row) const {
  if (first >= std::min(row.size(), ids.size()) || row[first] != ids[first]) return 0;
  const size_t shared = common_length(row, ids);
  return shared > first ? shared : 0;
}

StatePool::Found StatePool::find(Ids ids) const {
  Found best;
  for (size_t number = 0; number < states_.size(); ++number) {
    const State& state = states_[number];
    if (state.ready <= best.tokens) continue;
    const size_t tokens = std::min(state.shared_with(ids), state.ready);
    if (tokens > best.tokens) best = {tokens, static_cast<int32_t>(number)};
  }
  return best;
}

StatePool::Found StatePool::read(Ids ids, Pins& pins) {
  const Found found = find(ids);
  if (found.state != kNoState) pin(states_[found.state], found.tokens, Rank::kTip, pins);
  return found;
}

bool StatePool::write(const Row& row, Pins& pins, std::vector<StateStore>& stores) {
  const size_t first = chunk_start(row.ids.size() - 1);
  const size_t firm = std::min(row.firm, row.ids.size());
  State* target = nullptr;
  size_t kept = first;
  for (State& state : states_) {
    const size_t shared = state.first == first ? state.shared_with(row.ids) : 0;
    if (shared == row.ids.size() && (shared <= state.ready || state.writer == &pins)) {
      pin(state, firm, row.rank, pins);
      return true;
    }
    const bool rest_is_spare = state.writer == nullptr
                                   ? shared >= state.firm
                                   : state.writer == &pins && shared == state.ids.size();
    if (rest_is_spare && shared > kept) {
      target = &state;
      kept = shared;
    }
  }
  if (target == nullptr) target = evict();
  if (target == nullptr) return false;

  const int32_t number = pin(*target, firm, row.rank, pins);
  target->writer = &pins;
  target->first = first;
  target->ready = std::min(target->ready, kept);
  target->ids.assign(row.ids.begin(), row.ids.end());
  stores.push_back({row.tokens.back(), number, static_cast<int32_t>(kept - first)});
  return true;
}

// If a draft was accepted into the next chunk, the tip lies one chunk before the state that is
// read.
void StatePool::retire(Ids ids, size_t resumed, Rank rank) {
  for (State& state : states_) {
    const bool is_behind = state.first < resumed && resumed <= state.first + 2 * kChunkTokens &&
                           state.first + kChunkTokens < ids.size();
    if (is_behind && state.rank <= rank && state.shared_with(ids) >= state.firm)
      state.rank = Rank::kSpare;
  }
}

void StatePool::release(Pins& pins, bool written) noexcept {
  for (const int32_t number : pins) {
    State& state = states_[number];
    --state.pins;
    if (state.writer != &pins) continue;
    if (!written) state.ids.resize(state.ready);
    state.ready = state.ids.size();
    state.firm = std::min(state.firm, state.ready);
    state.writer = nullptr;
    if (state.ids.empty()) state.rank = Rank::kSpare;
  }
  pins.clear();
}

// An empty state, or null if all are pinned.
StatePool::State* StatePool::evict() {
  const auto worth = [](const State& state) {
    return std::tuple(state.pins > 0, state.rank != Rank::kSpare, state.last_use);
  };
  const auto least = std::ranges::min_element(states_, {}, worth);
  const bool is_free = least != states_.end() && least->pins == 0;
  if (states_.size() < capacity_ && !(is_free && least->rank == Rank::kSpare))
    return &states_.emplace_back();
  return is_free ? &(*least = State()) : nullptr;
}

// The run counts on the state's first `firm` ids.
int32_t StatePool::pin(State& state, size_t firm, Rank rank, Pins& pins) {
  pins.push_back(static_cast<int32_t>(&state - states_.data()));
  ++state.pins;
  state.firm = std::max(state.firm, firm);
  state.rank = std::max(state.rank, rank);
  state.last_use = ++uses_;
  return pins.back();
}

}  // namespace amx
