// The back end and the tuning that a session runs with.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/isa.h"
#include "ops/ort.h"

namespace amx {

class Machine {
 public:
  // The machine of the provider that runs the node. The nodes that a session gives to the CPU
  // provider share one, which is settled when the first of them is created.
  static std::shared_ptr<const Machine> of_node(const OrtKernelInfo* node);

  // Warns through the logger of each notice that this process has not given yet.
  Machine(const Selection& selection, const Ort::Logger& logger);

  const Isa& isa() const { return *isa_; }

  // That a better back end was refused, or a tuning file ignored.
  const std::vector<std::string>& notices() const { return notices_; }

  template <class Job>
  void run(const Job& job, OrtKernelContext* context) const {
    backend_->run(job, {SessionExecutor(context), tuning_});
  }

 private:
  const Isa* isa_;
  const Backend* backend_;
  Tuning tuning_;
  std::vector<std::string> notices_;
};

// As much of our provider as its operators know.
struct MachineOwner : OrtEp {
  std::shared_ptr<const Machine> machine;
};

}  // namespace amx
