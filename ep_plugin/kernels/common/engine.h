// What an instruction set supplies to the matrix product (gemm.h). An engine has:
//
//   Encoding                    of the activations (encodings.h)
//   Sum                         float or int32_t
//   kRows                       the rows of a strip
//   multiply(block, sideline)   multiplies a strip by a panel; it makes kPasses over the steps, and
//                               calls sideline() after each step
//   kStaged                     whether weights need converting before use; if so, it also has
//   stage(stored, steps, out)   which converts that many of the encoding's steps of one panel
//   kRunsBesideVectors          whether the vector unit is free during a multiply
//   Session                     is alive on a thread while it multiplies
#pragma once

#include "kernels/common/simd.h"
#include "kernels/matrix.h"

namespace amx::AMX_BACKEND {

template <class Sum>
struct Block {
  const std::byte* strip;
  size_t rows;
  const std::byte* panel;
  size_t steps;
  Sum* sums;  // a whole strip of rows, 32 columns
  size_t stride;
  bool accumulate;     // add to the sums, or else replace them
  bool panel_streams;  // it comes from L2, and will be gone from L1 before its next use
};

// What the engines on the vector unit have in common.
struct VectorEngine {
  static constexpr bool kStaged = true;
  static constexpr bool kRunsBesideVectors = false;
  struct Session {};
};

// Draws the next weights from memory into L2, a few lines at a time, while others are multiplied.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const std::byte* start, size_t bytes, size_t calls)
      : next_(start),
        end_(start + bytes),
        stride_(ceil_div(bytes / kCacheLine, calls) * kCacheLine) {}

  HWY_INLINE void operator()() {
    const std::byte* stop = next_ + HWY_MIN(stride_, static_cast<size_t>(end_ - next_));
    for (; next_ < stop; next_ += kCacheLine) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;
  size_t stride_ = 0;
};

}  // namespace amx::AMX_BACKEND
