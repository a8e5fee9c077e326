// The seam between ONNX Runtime's C interface and the kernels.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <exception>
#include <mutex>
#include <new>
#include <set>
#include <stdexcept>
#include <string_view>

#include "kernels/error.h"
#include "kernels/executor.h"

#define AMX_EXPORT extern "C" __attribute__((visibility("default")))

namespace amx {

// Binds the C++ wrappers to the runtime that loaded us. Returns an error if that one is too old.
OrtStatus* init_api(const OrtApiBase* base) noexcept;

// No exception may cross the C interface: this turns one into a status that begins with `where`.
template <class Work>
OrtStatus* guarded(std::string_view where, const Work& work) noexcept {
  const auto failure = [&](OrtErrorCode code, const char* cause) {
    return Ort::GetApi().CreateStatus(code, join(where, ": ", cause).c_str());
  };
  try {
    work();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return Ort::GetApi().CreateStatus(ORT_FAIL, "onnxruntime-ep-amx: out of memory");
  } catch (const std::invalid_argument& error) {
    return failure(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return failure(ORT_FAIL, error.what());
  }
}

// ONNX Runtime does not tell how many threads a session has, so this counts those that it meets.
class PoolCensus {
 public:
  void note_this_thread();
  size_t threads() const { return 1 + helpers_; }

 private:
  inline static std::atomic<uint64_t> last_id_ = 0;

  const uint64_t id_ = ++last_id_;
  std::mutex mutex_;
  std::set<std::thread::id> met_;
  std::atomic<size_t> helpers_ = 0;
};

// The session's intra-op thread pool.
class SessionExecutor final : public Executor {
 public:
  explicit SessionExecutor(OrtKernelContext* context, PoolCensus* census = nullptr)
      : context_(context), census_(census) {}

  size_t threads() const override { return census_ != nullptr ? census_->threads() : 1; }
  size_t most_threads() const override;

  // That of the thread that runs the session.
  const Gate& gate() const override;

 private:
  void run(size_t count, void (*call)(const void*, size_t), const void* task) const override;

  Ort::KernelContext context_;
  PoolCensus* census_;
};

}  // namespace amx
