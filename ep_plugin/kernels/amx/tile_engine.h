// The micro-kernel of 2x2 tiles: 32 rows by 32 columns, with one tile load for each multiply.
#pragma once

#include <immintrin.h>

#include "kernels/amx/tiles.h"
#include "kernels/common/encodings.h"
#include "kernels/common/engine.h"

namespace amx::AMX_BACKEND {

// The tiles take denormals for zero. The vector code around them does so too, and is spared the
// microcode that each would cost.
class TileThread {
 public:
  TileThread() { _mm_setcsr(callers_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~TileThread() { _mm_setcsr(callers_); }
  TileThread(const TileThread&) = delete;
  TileThread& operator=(const TileThread&) = delete;

 private:
  TileConfiguration configuration_;
  unsigned callers_ = _mm_getcsr();
};

template <class Encoding, class Sum>
struct TileEngine : EngineOf<Encoding, Sum, 2 * kTileRows> {
  using ThreadState = TileThread;
  static constexpr size_t kPrefetchesPerStep = 1;
  static constexpr bool kStaged = false;  // Tiles load straight from the mapped file.
  static constexpr bool kOverlapsEpilogue = true;

  // Rows past block.rows hold whatever was in the strip. No other row depends on them.
  template <class BetweenSteps>
  static void micro_kernel(const Block<Sum>& block, const BetweenSteps& between_steps) {
    multiply_steps(
        block, [first = block.stored](size_t step) { return first + step * kStepBytes; },
        between_steps);
  }

  // For a panel whose steps lie anywhere.
  template <class PanelStep, class BetweenSteps>
  static void multiply_steps(const Block<Sum>& block, const PanelStep& panel,
                             const BetweenSteps& between) {
    if (block.rows <= kTileRows)
      return multiply_tiles<false, Streams::kNeither>(block, panel, between);
    if (block.panel_streams) return multiply_tiles<true, Streams::kPanel>(block, panel, between);
    if (block.strip_streams) return multiply_tiles<true, Streams::kStrip>(block, panel, between);
    multiply_tiles<true, Streams::kNeither>(block, panel, between);
  }

 private:
  enum class Streams : uint8_t { kNeither, kPanel, kStrip };

  template <bool kLower, Streams kStreams, class PanelStep, class BetweenSteps>
  static void multiply_tiles(const Block<Sum> block, const PanelStep& panel_step,
                             const BetweenSteps& between_steps) {
    constexpr Tile<0> kSum00;
    constexpr Tile<1> kSum01;
    constexpr Tile<2> kSum10;
    constexpr Tile<3> kSum11;
    constexpr Tile<4> kA0;
    constexpr Tile<5> kA1;
    constexpr Tile<6> kB0;
    constexpr Tile<7> kB1;

    const size_t stride = block.stride * sizeof(Sum);
    const auto each_sum = [&](const auto& visit) {
      visit(kSum00, block.sums);
      if constexpr (kLower) visit(kSum10, block.sums + kTileRows * block.stride);
      visit(kSum01, block.sums + kTileColumns);
      if constexpr (kLower) visit(kSum11, block.sums + kTileRows * block.stride + kTileColumns);
    };
    const auto load_panel = [](auto tile, const std::byte* from) {
      kStreams == Streams::kPanel ? tile.stream(from) : tile.load(from);
    };
    const auto load_strip = [](auto tile, const std::byte* from) {
      kStreams == Streams::kStrip ? tile.stream(from) : tile.load(from);
    };

    each_sum(
        [&](auto sum, Sum* place) { block.accumulate ? sum.load(place, stride) : sum.zero(); });
    const std::byte* a = block.strip;
    // Tiles are not renamed: a load waits for its tile's last use, so each comes as late as it can.
    for (size_t step = 0; step < block.steps; ++step, a += kStepBytes) {
      const std::byte* b = panel_step(step);
      load_strip(kA0, a);
      load_panel(kB0, b);
      kSum00.add_product<Sum>(kA0, kB0);
      if constexpr (kLower) {
        load_strip(kA1, a + kTileBytes);
        kSum10.add_product<Sum>(kA1, kB0);
      }
      load_panel(kB1, b + kTileBytes);
      kSum01.add_product<Sum>(kA0, kB1);
      if constexpr (kLower) kSum11.add_product<Sum>(kA1, kB1);
      between_steps();
    }
    each_sum([&](auto sum, Sum* place) { sum.store(place, stride); });
  }
};

using Bf16TileEngine = TileEngine<Bf16Encoding, float>;
using Int8TileEngine = TileEngine<Int8Encoding<0>, int32_t>;

}  // namespace amx::AMX_BACKEND
