// An executor for tests, benchmarks and the tuner. In a session, ONNX Runtime's pool does this job.
#pragma once

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "kernels/executor.h"

namespace amx {

// Its threads spin, as ONNX Runtime's do, so keep it only while it has work. One caller at a time.
class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(size_t threads) {
    for (size_t i = 1; i < threads; ++i) {
      helpers_.emplace_back([this](const std::stop_token& stop) {
        for (size_t seen = 0; !stop.stop_requested(); std::this_thread::yield()) {
          if (round_ == seen) continue;
          ++seen;
          work();
          --busy_;
        }
      });
    }
  }

  size_t threads() const override { return helpers_.size() + 1; }

 private:
  struct Job {
    TaskQueue queue;
    void (*call)(const void*, size_t);
    const void* task;
    FirstError error = {};
  };

  void run(size_t count, void (*call)(const void*, size_t), const void* task) const override {
    Job job{TaskQueue(1, count, 1), call, task};
    job_ = &job;
    busy_ = helpers_.size();
    ++round_;
    work();
    while (busy_ > 0) std::this_thread::yield();
    job_ = nullptr;
    job.error.rethrow();
  }

  void work() const {
    while (const auto run = job_->queue.take()) {
      job_->error.guard([&] { job_->call(job_->task, run->begin); });
    }
  }

  mutable Job* job_ = nullptr;
  mutable std::atomic<size_t> round_ = 0;
  mutable std::atomic<size_t> busy_ = 0;
  std::vector<std::jthread> helpers_;
};

}  // namespace amx
