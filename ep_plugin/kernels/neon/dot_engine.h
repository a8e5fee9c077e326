// int8 products with SDOT, which multiplies one word of a row by the same word of four columns.
// That is how the weights are stored, so they are read straight from the mapped file.
#pragma once

#include <arm_neon.h>

#include "kernels/common/engine.h"

namespace amx::AMX_BACKEND {

// 6 x 4 sums, four words of each row and two weights fill the 32 registers.
struct DotEngine : EngineOf<Int8Encoding<0>, int32_t, 6> {
  static constexpr bool kStaged = false;
  static constexpr size_t kPrefetchesPerStep = kPanelColumns / kTileColumns;

  static void micro_kernel(const Block<Sum>& block, WeightPrefetcher& prefetcher) {
    with_constant<kMr>(block.rows, [&](auto rows) { multiply_rows<rows>(block, prefetcher); });
  }

 private:
  static constexpr size_t kVectors = kTileColumns / kLanes;

  template <int kWord>
  static HWY_INLINE Ints add_product(Ints sum, Ints weights, Ints words) {
    return Ints(vdotq_laneq_s32(sum.raw, vreinterpretq_s8_s32(weights.raw),
                                vreinterpretq_s8_s32(words.raw), kWord));
  }

  template <size_t kCount>
  static AMX_KERNEL void multiply_rows(const Block<Sum>& shared_block,
                                       WeightPrefetcher& shared_prefetcher) {
    const Block<Sum> block = shared_block;  // These two stay in registers.
    WeightPrefetcher prefetcher = shared_prefetcher;
    for (size_t column = 0; column < kPanelColumns; column += kTileColumns) {
      Ints sums[kCount * kVectors];
      unrolled<kCount * kVectors>([&](auto i) { sums[i] = hn::Zero(kI32); });
      for (size_t step = 0; step < block.steps; ++step) {
        const std::byte* strip = block.strip + step * kStripStepBytes;
        const std::byte* tile = block.stored + step * kStepBytes + offset_in_step(column);
#pragma GCC unroll 1
        for (size_t word = 0; word < kTileRows; word += kLanes) {
          add_words<kCount>(sums, strip + word * sizeof(int32_t), tile + word * kTileRowBytes);
        }
        prefetcher();
      }
      unrolled<kCount * kVectors>(
          [&](auto i) { block.put(i / kVectors, column + i % kVectors * kLanes, sums[i]); });
    }
    shared_prefetcher = prefetcher;
  }

  // One vector of words from each row.
  template <size_t kCount>
  static void add_words(Ints* sums, const std::byte* strip, const std::byte* tile_rows) {
    Ints words[kCount];
    unrolled<kCount>([&](auto row) { words[row] = load_as(kI32, strip + row * kTileRowBytes); });
    unrolled<kLanes * kVectors>([&](auto i) {
      const Ints weights = load_as(kI32, tile_rows + i * kVectorBytes);
      unrolled<kCount>([&](auto row) {
        Ints& sum = sums[row * kVectors + i % kVectors];
        sum = add_product<decltype(i)::value / kVectors>(sum, weights, words[row]);
      });
    });
  }
};

}  // namespace amx::AMX_BACKEND
