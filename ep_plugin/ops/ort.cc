#include "ops/ort.h"

namespace amx {
namespace {

thread_local Gate gate_of_thread;

}  // namespace

// For running/gate.py. Any thread may set a gate, for as long as its own thread lives.
AMX_EXPORT Gate* AmxGateOfThread() { return &gate_of_thread; }
AMX_EXPORT void AmxGateSet(Gate* gate, Gate::State state) { gate->set(state); }

OrtStatus* init_api(const OrtApiBase* base) noexcept {
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    const std::string message = join("onnxruntime-ep-amx needs ONNX Runtime 1.", ORT_API_VERSION,
                                     " or later, and this is ", base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
  }
  // Once only, since other threads may be reading it.
  [[maybe_unused]] static const bool bound = (Ort::InitApi(api), true);
  return nullptr;
}

const Gate& SessionExecutor::gate() const { return gate_of_thread; }

void SessionExecutor::run(size_t count, void (*call)(const void*, size_t), const void* task) const {
  FirstError error;
  auto guarded_call = [&](size_t index) { error.guard([&] { call(task, index); }); };
  context_.ParallelFor(
      [](void* self, size_t index) { (*static_cast<decltype(guarded_call)*>(self))(index); }, count,
      0, &guarded_call);
  error.rethrow();
}

}  // namespace amx
