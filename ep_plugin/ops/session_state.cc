#include "ops/session_state.h"

#include <map>
#include <mutex>
#include <set>

#include "kernels/tuning_file.h"
#include "ops/domain.h"

namespace amx {
namespace {

// Every session would have the same to say.
void warn_once(const Ort::Logger& logger, const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::scoped_lock lock(mutex);
  if (said.insert(message).second) {
    ORT_CXX_LOG(logger, ORT_LOGGING_LEVEL_WARNING, join("onnxruntime-ep-amx: ", message).c_str());
  }
}

// A session has a logger of its own, which is all that a node of the CPU provider can know it by.
std::shared_ptr<const SessionState> state_of_session(const OrtLogger* logger) {
  static std::mutex mutex;
  static std::map<const OrtLogger*, std::weak_ptr<const SessionState>> sessions;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<const SessionState> state = sessions[logger].lock();
  if (!state) {
    std::erase_if(sessions, [](const auto& session) { return session.second.expired(); });
    sessions[logger] = state =
        std::make_shared<const SessionState>(select_isa(), Ort::Logger(logger));
  }
  return state;
}

}  // namespace

std::shared_ptr<const SessionState> SessionState::of_node(const OrtKernelInfo* node) {
  const OrtEp* provider = nullptr;
  // It fails for the CPU provider, which is no plugin.
  const Ort::Status ignored(Ort::GetEpApi().KernelInfo_GetEp(node, &provider));
  if (provider != nullptr && std::string_view(provider->GetName(provider)) == kProviderName) {
    return static_cast<const StateOwner*>(provider)->state;
  }
  const OrtLogger* logger = nullptr;
  Ort::ThrowOnError(Ort::GetApi().KernelInfo_GetLogger(node, &logger));
  return state_of_session(logger);
}

SessionState::SessionState(const Selection& selection, const Ort::Logger& logger)
    : isa_(&selection.isa), backend_(isa_->backend()) {
  LoadedTuning loaded = load_tuning(isa_->name);
  tuning_ = std::move(loaded.tuning);
  for (const std::string& notice : {selection.notice, loaded.notice}) {
    if (notice.empty()) continue;
    notices_.push_back(notice);
    warn_once(logger, notice);
  }
}

}  // namespace amx
