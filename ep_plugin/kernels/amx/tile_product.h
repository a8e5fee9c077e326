// Keeps the tiles at work from one block of a GEMM to the next, and through its epilogue.
//
// They work beside the vector unit only if their steps come one at a time, between a few dozen
// vector instructions. That is too few to repay a call, so an epilogue's own loop takes the steps.
#pragma once

#include <utility>

#include "kernels/amx/tile_sums.h"
#include "kernels/common/engine.h"

namespace amx::AMX_BACKEND {

// Draws the next weights into L2 at an even pace, from four places side by side. The hardware then
// follows four streams, and keeps more lines on their way than for one.
class PacedPrefetcher {
 public:
  PacedPrefetcher() = default;
  PacedPrefetcher(const std::byte* begin, const std::byte* end, size_t calls)
      : begin_(begin),
        stream_bytes_(round_up((end - begin) / kStreams, kCacheLine)),
        pace_(ceil_div(stream_bytes_, calls)) {}

  HWY_INLINE void operator()(size_t calls = 1) {
    for (due_ = std::min(due_ + calls * pace_, stream_bytes_); done_ < due_; done_ += kCacheLine) {
      for (size_t i = 0; i < kStreams; ++i) prefetch(begin_ + i * stream_bytes_ + done_);
      asm("" : "+r"(done_));  // or GCC works out its final value apart
    }
  }

 private:
  static constexpr size_t kStreams = 4;

  const std::byte* begin_ = nullptr;
  size_t stream_bytes_ = 0;
  size_t pace_ = 0;
  size_t due_ = 0;
  size_t done_ = 0;
};

// A block's sums stay in the tiles until the next block's first step, or flush(). So the tiles work
// on while the caller finds that block, and a quarter's store hides behind another's multiply.
template <class Sum>
class TileProduct {
 public:
  // Prefetches share the loads' buffers, and do least harm a few at a time.
  static constexpr size_t kPrefetchesPerStep = 4;

  PacedPrefetcher prefetcher;

  // epilogue() finishes so many results of earlier blocks, and calls advance() on its way. All
  // blocks have the same stride.
  void multiply(const Block<Sum>& block, size_t results, const auto& epilogue) {
    strip_ = block.strip;
    panel_ = block.stored;
    done_ = 0;
    end_ = block.steps * kStepBytes;
    results_ahead_ = 0;
    results_per_step_ = static_cast<uint32_t>(results) / static_cast<uint32_t>(block.steps);
    with_tile_sums<Sum>(block.rows, [&](auto sums) {
      take_first_step(sums, block);
      constexpr bool kIsWhole = sums.kRows > kTileRows;  // as advance() takes it to be
      if (kIsWhole) epilogue();
      while (done_ < end_) step(sums, [&](auto) { prefetcher(kPrefetchesPerStep / sums.kTiles); });
      if (!kIsWhole) epilogue();
    });
  }

  HWY_INLINE void advance(size_t results) {
    results_ahead_ += static_cast<ptrdiff_t>(results);
    if (results_ahead_ <= 0 || done_ == end_) return;
    results_ahead_ -= results_per_step_;
    step(TileSums<Sum>(), [](auto) {});
    prefetcher(kPrefetchesPerStep);
  }

  void flush() {
    if (held_ == nullptr) return;
    with_tile_sums<Sum>(held_rows_, [&](auto sums) { sums.put(held_, stride_); });
    held_ = nullptr;
  }

 private:
  void take_first_step(auto sums, const Block<Sum>& block) {
    if (sums.kRows != held_rows_) flush();
    Sum* const held = std::exchange(held_, block.sums);
    held_rows_ = sums.kRows;
    stride_ = block.stride;
    step(sums, [&](auto quarter) {
      if (held != nullptr) quarter.put(held, block.stride);
      quarter.start(block.sums, block.stride, block.accumulate);
    });
    prefetcher(kPrefetchesPerStep);
  }

  void step(auto sums, const auto& before) {
    const size_t at = std::exchange(done_, done_ + kStepBytes);
    sums.template add_step<Streams::kStrip>(strip_ + at, panel_ + at, before);
  }

  const std::byte* strip_ = nullptr;
  const std::byte* panel_ = nullptr;
  size_t done_ = 0;  // in bytes of either
  size_t end_ = 0;
  ptrdiff_t results_ahead_ = 0;  // of the steps
  ptrdiff_t results_per_step_ = 0;

  Sum* held_ = nullptr;  // where the sums in the tiles belong
  size_t held_rows_ = 0;
  size_t stride_ = 0;
};

}  // namespace amx::AMX_BACKEND
