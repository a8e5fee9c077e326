// The back end and the tuning that a node runs with, chosen when its session is created.
#pragma once

#include "kernels/backend.h"
#include "ops/ort.h"

namespace amx {

class Machine {
 public:
  // Warns through `logger` if a better back end was refused, or a tuning file ignored.
  explicit Machine(const Ort::Logger& logger);

  template <class Job>
  void run(const Job& job, OrtKernelContext* context) const {
    backend_->run(job, {SessionExecutor(context), tuning_});
  }

 private:
  const Backend* backend_;
  Tuning tuning_;
};

}  // namespace amx
