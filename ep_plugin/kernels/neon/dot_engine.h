// int8 products with SDOT, which multiplies one word of a row by the same word of four columns.
// That is how the weights are stored, so they are read straight from the mapped file.
#pragma once

#include <arm_neon.h>

#include "kernels/common/engine.h"
#include "kernels/neon/int4_streaming.h"
#include "kernels/portable/streaming.h"

namespace amx::AMX_BACKEND {

// 6 x 4 sums, four words of each row and two weights fill the 32 registers.
struct DotEngine : EngineOf<Int8Encoding<0>, int32_t, 6> {
  static constexpr bool kStaged = false;
  static constexpr size_t kPrefetchesPerStep = kPanelColumns / kTileColumns;

  static void micro_kernel(const Block<Sum>& block, WeightPrefetcher& prefetcher) {
    with_constant<kMr>(block.rows, [&](auto rows) { multiply_rows<rows>(block, prefetcher); });
  }

  static void stream(const Block<Sum>& block, WeightFormat format, const std::byte* next) {
    if (stream_codes<DotEngine>(block, format, next)) return;
    with_constant<kMr>(block.rows,
                       [&](auto rows) { stream_tiles<DotEngine, rows>(block, format, next); });
  }

  static HWY_INLINE Ints words_of(const std::byte* strip, size_t row, size_t word) {
    return load_as(kI32, strip + row * kTileRowBytes + word * sizeof(int32_t));
  }

  template <int kWord>
  static HWY_INLINE Ints add_product(Ints sum, Ints weights, Ints words) {
    return Ints(vdotq_laneq_s32(sum.raw, vreinterpretq_s8_s32(weights.raw),
                                vreinterpretq_s8_s32(words.raw), kWord));
  }

  // One vector of words from each row.
  template <size_t kCount, size_t kVectors>
  static void add_words(Ints* sums, const std::byte* strip, size_t word, const std::byte* stored) {
    static_assert(kStreamedWords == kLanes);
    Ints words[kCount];
    unrolled<kCount>([&](auto row) { words[row] = words_of(strip, row, word); });
    unrolled<kLanes * kVectors>([&](auto i) {
      const Ints weights =
          load_as(kI32, stored + i / kVectors * kTileRowBytes + i % kVectors * kVectorBytes);
      unrolled<kCount>([&](auto row) {
        Ints& sum = sums[row * kVectors + i % kVectors];
        sum = add_product<decltype(i)::value / kVectors>(sum, weights, words[row]);
      });
    });
  }

 private:
  template <size_t kCount>
  static AMX_KERNEL void multiply_rows(const Block<Sum>& shared_block,
                                       WeightPrefetcher& shared_prefetcher) {
    constexpr size_t kVectors = kTileColumns / kLanes;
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
          add_words<kCount, kVectors>(sums, strip, word, tile + word * kTileRowBytes);
        }
        prefetcher();
      }
      unrolled<kCount * kVectors>(
          [&](auto i) { block.put(i / kVectors, column + i % kVectors * kLanes, sums[i]); });
    }
    shared_prefetcher = prefetcher;
  }
};

}  // namespace amx::AMX_BACKEND
