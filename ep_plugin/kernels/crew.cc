#include "kernels/crew.h"

#include <mutex>
#include <numeric>
#include <vector>

namespace amx {
namespace {

// A wait is mostly shorter than a system call. A long one may be for a thread that has no CPU.
class Spinner {
 public:
  explicit Spinner(const Executor& pool) : pool_(pool) {}

  void operator()() {
    constexpr size_t kShortWait = 100;
    if (++spins_ > kShortWait) return pool_.pause();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

 private:
  const Executor& pool_;
  size_t spins_ = 0;
};

// The parallel loop that a leader is in.
struct alignas(kCacheLine) Loop {
  std::atomic<size_t> unclaimed = 0;
  std::atomic<size_t> unfinished = 0;
  // These are read only after a claim, which keeps the leader in this loop.
  void (*call)(const void*, size_t) = nullptr;
  const void* task = nullptr;
  FirstError* error = nullptr;

  bool run_one() {
    size_t left = unclaimed.load(std::memory_order_relaxed);
    do {
      if (left == 0) return false;
    } while (!unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire));
    error->guard([&] { call(task, left - 1); });
    unfinished.fetch_sub(1, std::memory_order_release);
    return true;
  }
};

class Leader final : public Executor {
 public:
  Leader(const Executor& pool, Loop& loop, const std::atomic<size_t>& members)
      : pool_(pool), loop_(loop), members_(members) {}

  size_t threads() const override { return std::max<size_t>(pool_.threads(), members_); }

 private:
  void run(size_t count, void (*call)(const void*, size_t), const void* task) const override {
    FirstError error;
    loop_.call = call;
    loop_.task = task;
    loop_.error = &error;
    loop_.unfinished.store(count - 1, std::memory_order_relaxed);
    loop_.unclaimed.store(count - 1, std::memory_order_release);
    error.guard([&] { call(task, count - 1); });
    while (loop_.run_one()) continue;
    for (Spinner spin(pool_); loop_.unfinished.load(std::memory_order_acquire) > 0;) spin();
    loop_.error = nullptr;
    error.rethrow();
  }

  const Executor& pool_;
  Loop& loop_;
  const std::atomic<size_t>& members_;
};

class Crew {
 public:
  Crew(const Executor& pool, size_t jobs, const Step& step)
      : pool_(pool), gate_(pool.gate()), step_(step), waiting_(jobs), unfinished_(jobs) {
    std::iota(waiting_.rbegin(), waiting_.rend(), 0);
  }

  void run() {
    while (unfinished_ > 0) {
      gate_.pass();
      members_ = 0;
      disbanded_ = false;
      pool_.for_each(loops_.size(), [this](size_t) { serve(); });
    }
  }

 private:
  // Once one member has left at the gate all must, as only then can the pool be called again.
  bool goes_on() {
    if (!gate_.is_open()) disbanded_ = true;
    return !disbanded_;
  }

  void serve() {
    if (!goes_on()) return;
    const size_t member = members_++;
    const Leader leader(pool_, loops_[member], members_);
    while (const std::optional<size_t> job = take()) lead(*job, leader);
    while (goes_on() && leaders_ > 0) help(member);
  }

  std::optional<size_t> take() {
    const std::scoped_lock lock(mutex_);
    if (waiting_.empty() || !goes_on()) return std::nullopt;
    ++leaders_;
    const size_t job = waiting_.back();
    waiting_.pop_back();
    return job;
  }

  void lead(size_t job, const Leader& leader) {
    bool has_more = true;
    try {
      while (has_more && goes_on()) has_more = step_(job, leader);
    } catch (...) {
      disbanded_ = true;
      throw;
    }
    const std::scoped_lock lock(mutex_);
    has_more ? waiting_.push_back(job) : void(--unfinished_);
    --leaders_;
  }

  // Each member looks at its neighbours first, so that helpers spread over the leaders.
  void help(size_t member) {
    for (Spinner spin(pool_); goes_on() && leaders_ > 0; spin()) {
      for (size_t count = members_, i = 1; i < count; ++i) {
        if (loops_[(member + i) % count].run_one()) return;
      }
    }
  }

  const Executor& pool_;
  const Gate& gate_;
  const Step& step_;
  std::vector<Loop> loops_{pool_.most_threads()};
  std::mutex mutex_;
  std::vector<size_t> waiting_;  // The next is the last.
  size_t unfinished_;
  std::atomic<size_t> members_ = 0;
  std::atomic<size_t> leaders_ = 0;
  std::atomic<bool> disbanded_ = false;
};

}  // namespace

void run_in_crew(const Executor& pool, size_t jobs, const Step& step) {
  Crew(pool, jobs, step).run();
}

}  // namespace amx
