// What an instruction set supplies to the GEMM (gemm.h): a micro-kernel, and its operands' layout.
//
//   strip   MR rows of activations, encoded for the micro-kernel
//   panel   NR = 32 columns of weights
//   step    the inputs that one tile multiply covers: 32, or 64 in int8. Strips and panels are both
//           laid out step by step.
//
// The micro-kernel multiplies some steps of one strip by the same steps of one panel.
#pragma once

#include <concepts>

#include "kernels/common/encodings.h"
#include "kernels/common/simd.h"
#include "kernels/packed_weights.h"

namespace amx::AMX_BACKEND {

// The arguments of a micro-kernel.
template <class Sum>
struct Block {
  const std::byte* strip;
  size_t rows;
  const std::byte* stored;      // the panel, as the model's file has it in bf16 or int8
  std::byte* staged = nullptr;  // if kStaged: the panel, converted for the micro-kernel
  bool first_use = false;       // whether this call must fill `staged`
  size_t steps;
  Sum* sums;  // MR x NR
  size_t stride;
  bool accumulate;  // add to the sums, or else replace them
  size_t strip_plane_bytes = 0;

  // Integer sums are the same in any order, so a kernel may start from zero.
  HWY_INLINE void put(size_t row, size_t column, Ints sum) const {
    Sum* place = sums + row * stride + column;
    hn::StoreU(accumulate ? sum + hn::LoadU(kI32, place) : sum, kI32, place);
  }
};

// Draws the next weights from memory into L2, a few lines at a time, while others are multiplied.
class WeightPrefetcher {
 public:
  WeightPrefetcher() = default;
  WeightPrefetcher(const std::byte* begin, const std::byte* end, size_t calls)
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

// An engine that has a layout of its own, or several planes, makes them from an encoded strip.
template <class Engine>
concept ArrangesStrips = requires(const std::byte* strip, size_t count, std::byte* planes) {
  Engine::arrange(strip, /*rows=*/count, /*steps=*/count, planes);
};

// An engine with a micro-kernel for a GEMM of one strip, which takes any format as it is stored.
template <class Engine>
concept StreamsWeights = requires(const Block<typename Engine::Sum>& block, WeightFormat format,
                                  const std::byte* next) { Engine::stream(block, format, next); };

// EngineOf gives the usual value of all but the micro-kernel and kPrefetchesPerStep.
template <class Engine>
concept GemmEngine =
    RowEncoding<typename Engine::Encoding> &&
    (std::same_as<typename Engine::Sum, float> || std::same_as<typename Engine::Sum, int32_t>) &&
    std::default_initializable<typename Engine::ThreadState> &&
    (Engine::kUsesTiles ||
     requires(const Block<typename Engine::Sum>& block, WeightPrefetcher& prefetcher) {
       Engine::micro_kernel(block, prefetcher);
     }) &&
    requires {
      // How often the micro-kernel calls the prefetcher for each step.
      { Engine::kPrefetchesPerStep } -> std::convertible_to<size_t>;
      { Engine::kMr } -> std::convertible_to<size_t>;
    } && (ArrangesStrips<Engine> || Engine::kPlanes == 1);

// The usual engine, on the vector unit; others override what differs.
template <class EncodingType, class SumType, size_t kStripRows>
struct EngineOf {
  using Encoding = EncodingType;
  using Sum = SumType;
  static constexpr size_t kMr = kStripRows;

  // An operand may consist of several planes, each a run of steps of these sizes.
  static constexpr size_t kPlanes = 1;
  static constexpr size_t kStripStepBytes = kMr * Encoding::kStepBytes;
  static constexpr size_t kPanelStepBytes = kPanelColumns * Encoding::kStepBytes;

  // Whether weights are converted on their first use, and kept for a task's other strips.
  static constexpr bool kStaged = true;
  // If so the micro-kernel is that of overlap.h, which runs an epilogue between its steps.
  static constexpr bool kUsesTiles = false;
  // Lives on a thread for as long as it runs the micro-kernel.
  struct ThreadState {};
};

}  // namespace amx::AMX_BACKEND
