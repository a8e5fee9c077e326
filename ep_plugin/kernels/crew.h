// Runs independent jobs of many steps in one visit to a pool, so that no step waits for a wake-up
// and no job for another. Each thread leads a job. Once none is left to lead, it helps the leaders
// with their parallel loops. So any number of threads may turn up, at any time.
#pragma once

#include <functional>

#include "kernels/executor.h"

namespace amx {

// Does a job's next step, with the executor for its loops. Returns whether there are more.
using Step = std::function<bool(size_t job, const Executor&)>;

// Jobs are begun in their order. The pool's gate is looked at only between steps, and a job that
// it stops may go on on another thread.
void run_in_crew(const Executor& pool, size_t jobs, const Step& step);

}  // namespace amx
