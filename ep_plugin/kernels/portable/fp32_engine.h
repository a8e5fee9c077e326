// fp32 products, on weights that are widened from either format.
#pragma once

#include "kernels/common/engine.h"
#include "kernels/portable/streaming.h"

namespace amx::AMX_BACKEND {

// Input `kIndex` of each 32-bit word of stored weights.
template <WeightFormat kFormat, int kIndex>
HWY_INLINE Floats widen(Ints words) {
  if constexpr (kFormat == WeightFormat::kBf16) {
    return hn::BitCast(kF32,
                       kIndex == 0 ? hn::ShiftLeft<16>(words) : words & hn::Set(kI32, ~0xffff));
  } else {
    return hn::ConvertTo(kF32, hn::ShiftRight<24>(hn::ShiftLeft<24 - 8 * kIndex>(words)));
  }
}

// Staged weights are plain rows: [input][32 columns].
template <WeightFormat kFormat>
struct Fp32Engine : EngineOf<Fp32Encoding, float, 6> {
  // As many sums as leave room for the operands, in 32 registers or in 16.
  static constexpr size_t kVectors = HWY_ARCH_ARM_A64 ? 4 : 2;

  static constexpr size_t kPrefetchesPerStep = kPanelColumns / (kVectors * kLanes);

  static AMX_KERNEL void stage(const std::byte* stored, size_t steps, std::byte* out) {
    auto* rows = reinterpret_cast<float*>(out);
    for (size_t word = 0; word < steps * Encoding::kStepInputs / kPerWord; ++word) {
      const std::byte* tile_row =
          stored + word / kTileRows * kStepBytes + word % kTileRows * kTileRowBytes;
      for (size_t column = 0; column < kPanelColumns; column += kLanes) {
        const Ints words = load_as(kI32, tile_row + offset_in_step(column));
        unrolled<kPerWord>([&](auto i) {
          store(widen<kFormat, i>(words), rows + (word * kPerWord + i) * kPanelColumns + column);
        });
      }
    }
  }

  static void micro_kernel(const Block<Sum>& block, WeightPrefetcher& prefetcher) {
    if (block.first_use) stage(block.stored, block.steps, block.staged);
    with_constant<kMr>(block.rows, [&](auto rows) {
      for (size_t column = 0; column < kPanelColumns; column += kVectors * kLanes) {
        multiply_columns<rows>(block, column, prefetcher);
      }
    });
  }

  static void stream(const Block<Sum>& block, WeightFormat format, const std::byte* next) {
    with_constant<kMr>(block.rows,
                       [&](auto rows) { stream_tiles<Fp32Engine, rows>(block, format, next); });
  }

  template <size_t kCount, size_t kWidth>
  static void add_words(Floats* sums, const std::byte* strip, size_t word,
                        const std::byte* stored) {
    constexpr size_t kInputs = Encoding::kStepInputs;
    const float* inputs = reinterpret_cast<const float*>(strip) +
                          word * kPerWord / kInputs * kMr * kInputs + word * kPerWord % kInputs;
#pragma GCC unroll 1
    for (size_t i = 0; i < kStreamedWords; ++i, inputs += kPerWord, stored += kTileRowBytes) {
      unrolled<kPerWord>([&](auto k) {
        Floats weights[kWidth];
        unrolled<kWidth>([&](auto vector) {
          weights[vector] = widen<kFormat, k>(load_as(kI32, stored + vector * kVectorBytes));
        });
        unrolled<kCount * kWidth>([&](auto j) {
          sums[j] =
              hn::MulAdd(splat(inputs[j / kWidth * kInputs + k]), weights[j % kWidth], sums[j]);
        });
      });
    }
  }

 private:
  static constexpr size_t kPerWord = kFormat == WeightFormat::kBf16 ? 2 : 4;

  template <size_t kCount>
  static AMX_KERNEL void multiply_columns(const Block<Sum>& block, size_t column,
                                          WeightPrefetcher& prefetcher) {
    const auto place = [&](size_t i) {
      return block.sums + i / kVectors * block.stride + column + i % kVectors * kLanes;
    };
    Floats sums[kCount * kVectors];
    unrolled<kCount * kVectors>(
        [&](auto i) { sums[i] = block.accumulate ? load(place(i)) : splat(0); });
    const auto* strip = reinterpret_cast<const float*>(block.strip);
    const auto* weights = reinterpret_cast<const float*>(block.staged) + column;
    for (size_t step = 0; step < block.steps; ++step, strip += kMr * Encoding::kStepInputs) {
      for (size_t k = 0; k < Encoding::kStepInputs; ++k, weights += kPanelColumns) {
        unrolled<kCount * kVectors>([&](auto i) {
          const Floats input = splat(strip[i / kVectors * Encoding::kStepInputs + k]);
          sums[i] = hn::MulAdd(input, load(weights + i % kVectors * kLanes), sums[i]);
        });
      }
      prefetcher();
    }
    unrolled<kCount * kVectors>([&](auto i) { store(sums[i], place(i)); });
  }
};

}  // namespace amx::AMX_BACKEND
