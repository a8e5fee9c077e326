// The seam between ONNX Runtime's C interface and the kernels.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <exception>
#include <new>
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

// The session's intra-op thread pool.
class SessionExecutor final : public Executor {
 public:
  explicit SessionExecutor(OrtKernelContext* context) : context_(context) {}

  // That of the thread that runs the session.
  const Gate& gate() const override;

 private:
  void run(size_t count, void (*call)(const void*, size_t), const void* task) const override;

  Ort::KernelContext context_;
};

}  // namespace amx
