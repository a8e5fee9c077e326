#include "kernels/gate.h"

#include <stdexcept>

namespace amx {

void Gate::set(State state) {
  state_ = state;
  state_.notify_all();
}

void Gate::wait() const {
  state_.wait(kClosed);
  if (state_ == kCancelled) throw std::runtime_error("the run was cancelled");
}

}  // namespace amx
