// What a recurrent mixer reads and writes.
#pragma once

#include <array>
#include <span>

#include "kernels/backend.h"
#include "kernels/chunks.h"
#include "kernels/common/simd.h"

namespace amx::AMX_BACKEND {

struct Recurring {
  const RecurrenceSpec& spec;
  const Plan& plan;
  Matrix<const float> projected;
  Matrix<const float> inputs;  // what a state keeps of each token
  const float* zeros;          // as many as one token has inputs
  Matrix<float> out;
};

// Calls visit(slot, token) for those whose results the chunk gives.
template <class Visit>
inline void for_each_own_token(const Chunk& chunk, const Visit& visit) {
  for (size_t slot = chunk.own.begin; slot < chunk.own.end; ++slot) {
    if (const int32_t token = chunk[static_cast<ptrdiff_t>(slot)]; token >= 0) visit(slot, token);
  }
}

// The inputs in each of a chunk's slots, wherever they lie.
class ChunkInputs {
 public:
  ChunkInputs(const Recurring& job, const ChunkTree& tree, const Chunk& chunk)
      : spec_(job.spec), history_(job.spec.shape.history()), size_(history_ + chunk.own.end) {
    for (size_t i = 0; i < size_; ++i) {
      const int32_t place = chunk[static_cast<ptrdiff_t>(i - history_)];
      if (place >= 0) {
        rows_[i] = job.inputs[place];
      } else if (place == Chunk::kZeros) {
        rows_[i] = job.zeros;
      } else {
        rows_[i] = spec_.states.inputs(spec_.shape, tree.state, Chunk::slot_of_place(place));
      }
    }
  }

  const float* operator[](size_t slot) const { return rows_[history_ + slot]; }

  // Those before the chunk too.
  std::span<const float* const> all() const { return {rows_.data(), size_}; }

  // One vector of the causal convolution, whose place counts from the channel `first`.
  HWY_INLINE Floats convolved(size_t slot, size_t first, auto at) const {
    Floats sum = splat(0);
    for (size_t tap = 0; tap <= history_; ++tap)
      sum = hn::MulAdd(at.load(spec_.taps[tap] + first), at.load(rows_[slot + tap] + first), sum);
    return sum;
  }

 private:
  const RecurrenceSpec& spec_;
  size_t history_;
  size_t size_;
  std::array<const float*, Chunk::kHistory + kChunkTokens> rows_;
};

}  // namespace amx::AMX_BACKEND
