// Threads come from the caller: the kernels start none.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <optional>
#include <thread>

namespace amx {

class Executor {
 public:
  virtual ~Executor() = default;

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

// Hands out task numbers: to the caller from the front, and to the pool's threads from the back.
// One that is held up simply takes fewer. As tasks are numbered by rows, two threads each keep to
// their own tokens from one step to the next, and little crosses between their caches.
class TaskQueue {
 public:
  explicit TaskQueue(size_t count) : count_(count) {}

  std::optional<size_t> take() {
    if (taken_++ >= count_) return std::nullopt;
    return std::this_thread::get_id() == caller_ ? front_++ : count_ - ++back_;
  }

  // Calls work(first task) on each thread that finds a task; it goes on to take() the others.
  template <class Work>
  void serve(const Executor& executor, const Work& work) {
    executor.for_each(count_, [&](size_t) {
      if (const std::optional<size_t> first = take()) work(*first);
    });
  }

 private:
  size_t count_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<size_t> taken_ = 0;
  std::atomic<size_t> front_ = 0;
  std::atomic<size_t> back_ = 0;
};

// Calls task(0) to task(count - 1), through a queue.
template <class Task>
void share_out(const Executor& executor, size_t count, const Task& task) {
  TaskQueue queue(count);
  queue.serve(executor, [&](size_t first) {
    for (std::optional<size_t> next = first; next; next = queue.take()) task(*next);
  });
}

}  // namespace amx
