// Which chunk of which row each recurrent state (kernels/states.h) stands for, and which state is
// evicted next. States are large and few, so each has its own copy of its row's ids, and a search
// looks at them all. Not thread-safe.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/plan.h"

namespace amx {

class StatePool {
 public:
  using Ids = std::span<const int64_t>;

  // The states that one run reads or writes. They are not evicted until release().
  using Pins = std::vector<int32_t>;

  // Why a state is kept. A spare one is overwritten before any fresh memory is.
  enum class Rank : uint8_t {
    kSpare,
    kTip,          // A growing row ends in it.
    kRepeatedTip,  // The same, and all of that row came before.
    kFork,         // Rows are expected to go on from it in several ways.
  };

  struct Found {
    size_t tokens = 0;
    int32_t state = kNoState;
  };

  struct Row {
    Ids ids;          // up to the last token that the state is to hold
    size_t firm = 0;  // Ids past so many are guesses, to be overwritten unless a run reads them.
    Rank rank = Rank::kSpare;
    std::span<const int32_t> tokens;  // the run's, for the last ids, which read() did not find
  };

  explicit StatePool(size_t capacity) : capacity_(capacity) {}

  // The most of the first ids that a row could go on from.
  Found find(Ids ids) const;
  // The same, and pins that state.
  Found read(Ids ids, Pins& pins);
  // Plans the write, unless a state holds those ids already. Returns false if there is no room.
  bool write(const Row& row, Pins& pins, std::vector<StateStore>& stores);
  // A row that went on from its first `resumed` ids has got a tip of that rank at its end. The tips
  // that it has left behind become spare.
  void retire(Ids ids, size_t resumed, Rank rank);
  // Others may read a run's writes only from now on, and only if every layer has made them.
  void release(Pins& pins, bool written) noexcept;

  size_t capacity() const { return capacity_; }
  size_t ever_used() const { return states_.size(); }

 private:
  struct State {
    std::vector<int64_t> ids;
    size_t first = 0;  // of its chunk
    size_t ready = 0;  // The ids from here on are still being written, by `writer`.
    size_t firm = 0;   // The ids from here on are guesses that no run has read.
    const Pins* writer = nullptr;
    size_t pins = 0;
    Rank rank = Rank::kSpare;
    uint64_t last_use = 0;

    // How many first ids it has in common with a row, or 0 if they part before its chunk.
    size_t shared_with(Ids row) const;
  };

  State* evict();
  int32_t pin(State& state, size_t firm, Rank rank, Pins& pins);

  size_t capacity_;
  std::vector<State> states_;
  uint64_t uses_ = 0;
};

}  // namespace amx
