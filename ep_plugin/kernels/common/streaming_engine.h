// The x86 vector engines' micro-kernels for a GEMM of one strip, as in decoding. Each weight is
// then used once, so it is converted in registers and not staged. The time is that of the weights'
// trip from memory, which is shortest when they are read strictly in order.
#pragma once

#include "kernels/common/int4.h"
#include "kernels/common/integer_engine.h"

namespace amx::AMX_BACKEND {

// An IntegerEngine for weights that `Operands` converts.
template <class Encoding, size_t kMr, class Instruction, WeightOperands Operands>
struct StreamingEngine : IntegerEngine<Encoding, kMr, Instruction, convert_stored<Operands>> {
  // `next` is where the weights of the next call begin.
  static void stream(const Block<int32_t>& block, WeightFormat format, const std::byte* next) {
    with_constant<kMr>(block.rows, [&](auto rows) {
      if constexpr (Operands::kFormat == WeightFormat::kInt8) {
        if (format == WeightFormat::kInt4) return stream_int4<rows>(block, next);
      }
      stream_tiles<rows>(block, next);
    });
  }

 private:
  static constexpr size_t kParts = Operands::kParts;
  static constexpr size_t kVectors = kTileColumns / kLanes;            // of a tile's row
  static constexpr size_t kStripBytes = kParts * kMr * kTileRowBytes;  // that a stored step meets

  // The inputs of `row` that meet one part of a stored word.
  static HWY_INLINE Ints inputs(const std::byte* strip, size_t row, size_t word, size_t part) {
    const size_t index = word * kParts + part;
    return broadcast_word(strip + (index / kTileRows * kMr + row) * kTileRowBytes +
                          index % kTileRows * sizeof(int32_t));
  }

  // For each line that is read, one comes from memory into L2, and one from there into L1.
  static HWY_INLINE void prefetch_for(const std::byte* stored, const std::byte* next,
                                      size_t offset) {
    __builtin_prefetch(stored + offset + kStepBytes);
    prefetch(next + offset);
  }

  template <size_t kCount>
  static AMX_KERNEL void stream_tiles(const Block<int32_t> block, const std::byte* next) {
    Ints sums[2][kCount * kVectors] = {};
    for (size_t step = 0; step < block.steps / kParts; ++step, next += kStepBytes) {
      const std::byte* stored = block.stored + step * kStepBytes;
      const std::byte* strip = block.strip + step * kStripBytes;
#pragma GCC unroll 32
      for (size_t line = 0; line < 2 * kTileRows; ++line) {
        // Or GCC keeps the first tile's inputs for the second, on the stack.
        if (line == kTileRows) asm("" : "+r"(strip));
        prefetch_for(stored, next, line * kTileRowBytes);
#pragma GCC unroll 4
        for (size_t i = 0; i < kParts * kVectors; ++i) {
          const size_t part = i % kParts;
          const size_t vector = i / kParts;
          const Ints words = load_as(kI32, stored + line * kTileRowBytes + vector * kVectorBytes);
          const Ints weights = Operands::part(Operands::biased(words), part);
#pragma GCC unroll 16
          for (size_t row = 0; row < kCount; ++row) {
            Instruction::multiply_add(sums[line / kTileRows][row * kVectors + vector], weights,
                                      inputs(strip, row, line % kTileRows, part));
          }
        }
      }
    }
    unrolled<2 * kCount * kVectors>([&](auto i) {
      block.put(i / 2 / kVectors, i % 2 * kTileColumns + i / 2 % kVectors * kLanes,
                in_register(sums[i % 2][i / 2]));
    });
  }

  // A line holds codes of both tiles.
  template <size_t kCount>
  static AMX_KERNEL void stream_int4(const Block<int32_t> block, const std::byte* next) {
    Ints sums[kVectors][2 * kCount] = {};
    for (size_t step = 0; step < block.steps / kParts; ++step, next += kInt4StepBytes) {
      const std::byte* stored = block.stored + step * kInt4StepBytes;
      const std::byte* strip = block.strip + step * kStripBytes;
      prefetch_for(stored, next, 0);
      unrolled<kTileRows / kInt4GroupWords * kVectors>([&](auto i) {
        constexpr size_t kGroup = i / kVectors;
        constexpr size_t kVector = i % kVectors;
        asm("" : "+r"(strip));
        const Int4Columns<Operands::kBias> columns(stored, kVector * kLanes, kGroup);
#pragma GCC unroll 8
        for (size_t word = kGroup * kInt4GroupWords; word < (kGroup + 1) * kInt4GroupWords;
             ++word) {
          if (kVector == 0) prefetch_for(stored, next, (1 + word) * kTileRowBytes);
          add_word(sums[kVector], columns[word], strip, word);
        }
      });
    }
    unrolled<2 * kCount * kVectors>([&](auto i) {
      block.put(i / kVectors / 2, i / kVectors % 2 * kTileColumns + i % kVectors * kLanes,
                in_register(sums[i % kVectors][i / kVectors]));
    });
  }

  template <size_t kSums>
  static void add_word(Ints (&sums)[kSums], std::array<Ints, 2> tiles, const std::byte* strip,
                       size_t word) {
#pragma GCC unroll 2
    for (size_t part = 0; part < kParts; ++part) {
      const Ints left = Operands::part(tiles[0], part);
      const Ints right = Operands::part(tiles[1], part);
#pragma GCC unroll 16
      for (size_t row = 0; row < kSums / 2; ++row) {
        Instruction::multiply_add(sums[2 * row], sums[2 * row + 1], inputs(strip, row, word, part),
                                  left, right);
      }
    }
  }
};

}  // namespace amx::AMX_BACKEND
