// What the nodes of a session share: its back end, its tuning, and its own cache.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cache/kv_cache.h"
#include "kernels/backend.h"
#include "kernels/isa.h"
#include "ops/ort.h"

namespace amx {

class SessionState {
 public:
  // That of the provider that runs the node. The nodes that a session gives to the CPU
  // provider share one, which is settled when the first of them is created.
  static std::shared_ptr<const SessionState> of_node(const OrtKernelInfo* node);

  // Warns through the logger of each notice that this process has not given yet.
  SessionState(const Selection& selection, const Ort::Logger& logger);

  const Isa& isa() const { return *isa_; }

  // That a better back end was refused, or a tuning file ignored.
  const std::vector<std::string>& notices() const { return notices_; }

  // It holds a template's fixed start, for runs that have no cache of their caller's.
  const std::shared_ptr<KvCache>& prefix_cache() const { return prefix_cache_; }

  template <class Job>
  void run(const Job& job, OrtKernelContext* context) const {
    backend_->run(job, {SessionExecutor(context, &census_), tuning_});
  }

 private:
  const Isa* isa_;
  const Backend* backend_;
  Tuning tuning_;
  std::vector<std::string> notices_;
  std::shared_ptr<KvCache> prefix_cache_ = std::make_shared<KvCache>(0);
  mutable PoolCensus census_;
};

// As much of our provider as its operators know.
struct StateOwner : OrtEp {
  std::shared_ptr<const SessionState> state;
};

}  // namespace amx
