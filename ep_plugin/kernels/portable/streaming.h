// A GEMM of one strip, as in decoding, for the portable and Arm engines. Each weight is then used
// once, so it is converted in registers and not staged, and the time is that of its trip from
// memory. A panel's sums would not fit in the registers, so they wait in L1 between tiles.
#pragma once

#include <algorithm>

#include "kernels/common/engine.h"
#include "kernels/common/int4.h"

namespace amx::AMX_BACKEND {

// Asks for the weights strictly in order, at the pace of their use: the next call's from memory
// into L2, and this call's from there into L1.
template <size_t kCallsPerStep>
class StreamPrefetcher {
 public:
  StreamPrefetcher(const std::byte* stored, const std::byte* next, size_t step_bytes)
      : near_(stored + kStepBytes), far_(next), stride_(step_bytes / kCallsPerStep) {}

  // `kMostBytes` bounds the size of a step. A line may be asked for twice.
  template <size_t kMostBytes>
  HWY_INLINE void advance() {
#pragma GCC unroll 8
    for (size_t offset = 0; offset < kMostBytes / kCallsPerStep; offset += kCacheLine) {
      __builtin_prefetch(near_ + offset);
      prefetch(far_ + offset);
    }
    near_ += stride_;
    far_ += stride_;
  }

 private:
  const std::byte* near_;
  const std::byte* far_;
  size_t stride_;
};

// The tile rows that an engine takes at a time.
inline constexpr size_t kStreamedWords = 4;

template <class Sum>
void clear_unless_accumulating(const Block<Sum>& block, size_t rows) {
  if (block.accumulate) return;
  for (size_t row = 0; row < rows; ++row) {
    std::fill_n(block.sums + row * block.stride, kPanelColumns, Sum{});
  }
}

// Engine::add_words<kRows, kVectors>(sums, strip, word, weights) takes kStreamedWords rows of a
// tile from `word` on, of which `weights` is the first. Its sums are [row][vector of columns].
template <class Engine, size_t kRows, class Sum>
AMX_KERNEL void stream_tiles(const Block<Sum> block, WeightFormat format, const std::byte* next) {
  constexpr hn::Rebind<Sum, decltype(kI32)> kSums;
  // Whole lines, as long as their sums leave half of the registers to the operands.
  constexpr size_t kRegisters = HWY_ARCH_ARM_A64 ? 32 : 16;
  constexpr size_t kColumns = kRows * kTileColumns / kLanes <= kRegisters / 2
                                  ? kTileColumns
                                  : std::min(2 * kLanes, kTileColumns);
  constexpr size_t kVectors = kColumns / kLanes;

  const WeightShape shape{.format = format};
  const size_t strip_steps = shape.step_inputs() / Engine::Encoding::kStepInputs;
  StreamPrefetcher<kPanelColumns / kColumns * kTileRows / kStreamedWords> prefetcher(
      block.stored, next, shape.step_bytes());
  alignas(kCacheLine) std::byte expanded[kStepBytes];
  clear_unless_accumulating(block, kRows);

  const std::byte* stored = block.stored;
  for (size_t step = 0; step < block.steps; step += strip_steps, stored += shape.step_bytes()) {
    const std::byte* strip = block.strip + step * Engine::kStripStepBytes;
    const std::byte* tiles = stored;
    if (format == WeightFormat::kInt4) {
      expand_int4(stored, 1, expanded);
      tiles = expanded;
    }
#pragma GCC unroll 1
    for (size_t column = 0; column < kPanelColumns; column += kColumns) {
      const auto place = [&](size_t i) {
        return block.sums + i / kVectors * block.stride + column + i % kVectors * kLanes;
      };
      hn::Vec<decltype(kSums)> sums[kRows * kVectors];
      unrolled<kRows * kVectors>([&](auto i) { sums[i] = hn::LoadU(kSums, place(i)); });
#pragma GCC unroll 1
      for (size_t word = 0; word < kTileRows; word += kStreamedWords) {
        prefetcher.template advance<kStepBytes>();
        Engine::template add_words<kRows, kVectors>(
            sums, strip, word, tiles + offset_in_step(column) + word * kTileRowBytes);
      }
      unrolled<kRows * kVectors>([&](auto i) { hn::StoreU(sums[i], kSums, place(i)); });
    }
  }
}

}  // namespace amx::AMX_BACKEND
