// What an instruction set supplies to the matrix product (gemm.h). An engine is an EngineOf with
//
//   multiply(block, sideline)   multiplies a strip by a panel, converting the weights on their
//   first
//                               use, and pauses kPauses times for each step to call sideline()
//   arrange(strip, rows, steps, out)   if kPlanes > 1: makes the planes of an encoded strip
#pragma once

#include "kernels/common/simd.h"
#include "kernels/packed_weights.h"

namespace amx::AMX_BACKEND {

template <class Sum>
struct Block {
  const std::byte* strip;
  size_t rows;
  const std::byte* stored;      // the weights of one panel
  std::byte* staged = nullptr;  // if kStaged: room for them as the engine multiplies them,
  bool first_use = false;       // which it fills now, or has filled
  size_t steps;
  Sum* sums;  // a whole strip of rows, 32 columns
  size_t stride;
  bool accumulate;             // add to the sums, or else replace them
  bool panel_streams = false;  // it comes from L2, and will be gone from L1 before its next use
  size_t strip_plane_bytes = 0;

  // Integer sums are the same in any order, so a kernel may start from zero.
  HWY_INLINE void put(size_t row, size_t column, Ints sum) const {
    Sum* place = sums + row * stride + column;
    hn::StoreU(accumulate ? sum + hn::LoadU(kI32, place) : sum, kI32, place);
  }
};

// The usual engine, on the vector unit; others override what differs.
template <class RowEncoding, class SumType, size_t kStripRows>
struct EngineOf {
  using Encoding = RowEncoding;  // see encodings.h
  using Sum = SumType;           // float or int32_t
  static constexpr size_t kRows = kStripRows;

  // An operand may consist of several planes, each a run of steps of these sizes.
  static constexpr size_t kPlanes = 1;
  static constexpr size_t kStripStepBytes = kRows * Encoding::kStepBytes;
  static constexpr size_t kPanelStepBytes = kPanelColumns * Encoding::kStepBytes;

  static constexpr bool kStaged = true;
  static constexpr bool kRunsBesideVectors = false;
  struct Session {};  // alive on a thread while it multiplies
};

// Draws the next weights from memory into L2, a few lines at a time, while others are multiplied.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const std::byte* begin, const std::byte* end, size_t calls)
      : next_(begin), end_(end), lines_(ceil_div((end - begin) / kCacheLine, calls)) {}

  // It runs in the inner loops, where every instruction counts: so it may overshoot the end.
  HWY_INLINE void operator()() {
    if (next_ >= end_) return;
    size_t lines = lines_;
    do {
      prefetch(next_);
      next_ += kCacheLine;
      asm("" : "+r"(next_));  // or GCC works out its final value apart
    } while (--lines > 0);
  }

 private:
  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;
  size_t lines_ = 0;
};

}  // namespace amx::AMX_BACKEND
