// Lets another thread pause a run or cancel it, so that runs can take turns at one pool's threads.
#pragma once

#include <atomic>
#include <cstdint>

namespace amx {

class Gate {
 public:
  // NOLINTNEXTLINE(performance-enum-size): a futex has 32 bits
  enum State : int32_t { kOpen, kClosed, kCancelled };

  void set(State state);

  bool is_open() const { return state_.load(std::memory_order_relaxed) == kOpen; }

  // Sleeps while it is closed.
  void pass() const {
    if (!is_open()) wait();
  }

 private:
  // Not inline: a sealed back end would have its own copy of the library's table of waiters.
  void wait() const;

  std::atomic<State> state_ = kOpen;
};

inline constinit const Gate kAlwaysOpen;

}  // namespace amx
