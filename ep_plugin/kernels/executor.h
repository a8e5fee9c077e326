// Threads come from the caller: the kernels start none.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <thread>

#include "kernels/gate.h"
#include "kernels/matrix.h"

namespace amx {

class Executor {
 public:
  virtual ~Executor() = default;

  // While it is closed, the pool's threads are left to other runs.
  virtual const Gate& gate() const { return kAlwaysOpen; }

  // How many threads are expected to take part, and a number that they will not pass.
  virtual size_t threads() const = 0;
  virtual size_t most_threads() const { return threads(); }

  // A thread calls this while it waits for another.
  virtual void pause() const { std::this_thread::yield(); }

  // Calls task(0) to task(count - 1), in any order and on any thread, and rethrows what they throw.
  template <class Task>
  void for_each(size_t count, const Task& task) const {
    if (count == 1) {
      task(0);
    } else if (count > 1) {
      run(count, [](const void* self, size_t i) { (*static_cast<const Task*>(self))(i); }, &task);
    }
  }

 private:
  virtual void run(size_t count, void (*call)(const void*, size_t), const void* task) const = 0;
};

// Carries an exception from a pool's thread back to the caller.
class FirstError {
 public:
  template <class Work>
  void guard(const Work& work) noexcept {
    try {
      work();
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

// Hands out runs of tasks: to the caller from the front, and to the pool's threads from the back.
// One that is held up simply takes fewer. As tasks are numbered by rows, two threads each keep to
// their own tokens from one step to the next, and little crosses between their caches.
class TaskQueue {
 public:
  // Threads that share their caches do better side by side, all at the front.
  enum Ends : uint8_t { kBothEnds, kFront };

  // A run has at most `longest` tasks, and lies within one of the groups.
  TaskQueue(size_t groups, size_t group_size, size_t longest, Ends ends = kBothEnds)
      : count_(groups * group_size), group_size_(group_size), longest_(longest), ends_(ends) {}

  // At a closed gate it gives nothing, so that the thread leaves.
  std::optional<Range> take() {
    if (!gate_->is_open()) return std::nullopt;
    const bool from_front = ends_ == kFront || std::this_thread::get_id() == caller_;
    for (Left left = left_;;) {
      if (left.begin == left.end) return std::nullopt;
      // The runs shorten toward the end, so that the threads finish together.
      const size_t in_group =
          from_front ? group_size_ - left.begin % group_size_ : (left.end - 1) % group_size_ + 1;
      const auto size = static_cast<uint32_t>(
          std::min({longest_, in_group, ceil_div(left.end - left.begin, kTaper)}));
      const Left rest =
          from_front ? Left{left.begin + size, left.end} : Left{left.begin, left.end - size};
      if (left_.compare_exchange_weak(left, rest)) {
        return from_front ? Range{left.begin, rest.begin} : Range{rest.end, left.end};
      }
    }
  }

  // Calls work(first run) on each thread that finds a run; it goes on to take() the others.
  template <class Work>
  void serve(const Executor& executor, const Work& work) {
    gate_ = &executor.gate();
    for (Left left = left_; left.begin < left.end; left = left_) {
      gate_->pass();
      executor.for_each(std::min(count_, executor.most_threads()), [&](size_t) {
        if (const std::optional<Range> first = take()) work(*first);
      });
    }
  }

 private:
  static constexpr size_t kTaper = 4;

  struct Left {
    uint32_t begin;
    uint32_t end;
  };

  size_t count_;
  size_t group_size_;
  size_t longest_;
  Ends ends_;
  const Gate* gate_ = &kAlwaysOpen;
  std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<Left> left_ = Left{0, static_cast<uint32_t>(count_)};
};

// Calls work(run) for runs of at most `longest` tasks, which together are 0 to count - 1.
template <class Work>
void share_out(const Executor& executor, size_t count, size_t longest, const Work& work) {
  TaskQueue queue(1, count, longest);
  queue.serve(executor, [&](Range first) {
    for (std::optional<Range> run = first; run; run = queue.take()) work(*run);
  });
}

}  // namespace amx
