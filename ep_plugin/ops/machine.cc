#include "ops/machine.h"

#include <mutex>
#include <set>

#include "kernels/isa.h"
#include "kernels/tuning_file.h"

namespace amx {
namespace {

// Every node would have the same to say.
void warn_once(const Ort::Logger& logger, const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::scoped_lock lock(mutex);
  if (said.insert(message).second) {
    ORT_CXX_LOG(logger, ORT_LOGGING_LEVEL_WARNING, join("onnxruntime-ep-amx: ", message).c_str());
  }
}

}  // namespace

Machine::Machine(const Ort::Logger& logger) {
  const auto [isa, notice] = select_isa();
  backend_ = isa.backend;
  if (!notice.empty()) warn_once(logger, notice);

  LoadedTuning loaded = load_tuning(isa.name);
  tuning_ = std::move(loaded.tuning);
  if (!loaded.notice.empty()) warn_once(logger, loaded.notice);
}

}  // namespace amx
