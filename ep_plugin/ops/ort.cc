#include "ops/ort.h"

#include <utility>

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

void PoolCensus::note_this_thread() {
  thread_local uint64_t noted_in = 0;
  if (std::exchange(noted_in, id_) == id_) return;
  const std::scoped_lock lock(mutex_);
  met_.insert(std::this_thread::get_id());
  helpers_ = met_.size();
}

// Each call beyond the pool's size finds nothing to do, and costs a contended line.
size_t SessionExecutor::most_threads() const {
  static const size_t most = std::max(4U, std::thread::hardware_concurrency());
  return most;
}

const Gate& SessionExecutor::gate() const { return gate_of_thread; }

void SessionExecutor::run(size_t count, void (*call)(const void*, size_t), const void* task) const {
  FirstError error;
  auto guarded_call = [&, caller = std::this_thread::get_id()](size_t index) {
    error.guard([&] {
      if (census_ != nullptr && std::this_thread::get_id() != caller) census_->note_this_thread();
      call(task, index);
    });
  };
  context_.ParallelFor(
      [](void* self, size_t index) { (*static_cast<decltype(guarded_call)*>(self))(index); }, count,
      0, &guarded_call);
  error.rethrow();
}

}  // namespace amx
