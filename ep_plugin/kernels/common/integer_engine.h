// The engine of the x86 vector back ends. Each 32-bit word of a row holds two int16 or four int8
// inputs; it is broadcast, and meets two vectors that hold the same inputs for a column in each
// lane.
#pragma once

#include <cstring>

#include "kernels/common/engine.h"
#include "kernels/common/math.h"

namespace amx::AMX_BACKEND {

// `Layout` gives, as constants:
//   kRows, kWords     a step of the strip is [kRows][kWords]
//   kPanelStepBytes   a step of the panel has a tile row for each word,
//   kSecondVector     and this far from it, the second vector
// Instruction::multiply_add(sum0, sum1, word, weights0, weights1) adds the words' dot products.
template <class Layout, class Instruction, size_t kSums>
HWY_INLINE void add_products(const std::byte* strip, const std::byte* panel, size_t steps,
                             Ints (&sums)[kSums], Lookahead& lookahead) {
  constexpr size_t kRowBytes = Layout::kWords * sizeof(int32_t);
  for (size_t step = 0; step < steps; ++step) {
#pragma GCC unroll 16
    for (size_t word = 0; word < Layout::kWords; ++word) {
      const Ints first = load_as(kI32, panel + word * kTileRowBytes);
      const Ints second = load_as(kI32, panel + word * kTileRowBytes + Layout::kSecondVector);
      unrolled<kSums / 2>([&](auto row) {
        int32_t inputs = 0;
        std::memcpy(&inputs, strip + row * kRowBytes + word * sizeof inputs, sizeof inputs);
        Instruction::multiply_add(sums[2 * row], sums[2 * row + 1], hn::Set(kI32, inputs), first,
                                  second);
      });
    }
    strip += Layout::kRows * kRowBytes;
    panel += Layout::kPanelStepBytes;
    lookahead();
  }
}

// load_weights(stored, step, word, column) gives one vector of what the instruction multiplies.
template <class Encoding, size_t kStripRows, class Instruction, auto load_weights>
struct IntegerEngine : EngineOf<Encoding, int32_t, kStripRows> {
  static constexpr size_t kPasses = kPanelColumns / (2 * kLanes);

  static AMX_KERNEL void stage(const std::byte* stored, size_t steps, std::byte* out) {
    for (size_t step = 0; step < steps; ++step, out += kStepBytes) {
#pragma GCC unroll 4
      for (size_t word = 0; word < kTileRows; ++word) {
        unrolled<kPanelColumns / kLanes>([&](auto i) {
          store_bytes(load_weights(stored, step, word, i * kLanes),
                      out + word * kTileRowBytes + offset_in_step(i * kLanes));
        });
      }
    }
  }

  static void multiply(const Block<int32_t>& block, Lookahead& lookahead) {
    with_constant<kStripRows>(block.rows,
                              [&](auto rows) { multiply_rows<rows>(block, lookahead); });
  }

 private:
  struct Layout {
    static constexpr size_t kRows = kStripRows;
    static constexpr size_t kWords = kTileRows;
    static constexpr size_t kPanelStepBytes = kStepBytes;
    static constexpr size_t kSecondVector = offset_in_step(kLanes);
  };

  template <size_t kCount>
  static AMX_KERNEL void multiply_rows(const Block<int32_t> block, Lookahead& shared_lookahead) {
    Lookahead lookahead = shared_lookahead;  // in registers
    for (size_t column = 0; column < kPanelColumns; column += 2 * kLanes) {
      const auto place = [&](size_t i) {
        return block.sums + i / 2 * block.stride + column + i % 2 * kLanes;
      };
      Ints sums[2 * kCount];
      unrolled<2 * kCount>(
          [&](auto i) { sums[i] = block.accumulate ? hn::LoadU(kI32, place(i)) : hn::Zero(kI32); });
      add_products<Layout, Instruction>(block.strip, block.panel + offset_in_step(column),
                                        block.steps, sums, lookahead);
      unrolled<2 * kCount>([&](auto i) { hn::StoreU(sums[i], kI32, place(i)); });
    }
    shared_lookahead = lookahead;
  }
};

HWY_INLINE const std::byte* stored_word(const std::byte* stored, size_t step, size_t word,
                                        size_t column) {
  return stored + step * kStepBytes + word * kTileRowBytes + offset_in_step(column);
}

// Packing has scaled bf16 weights for int16 already, so rounding is all that is left. Widening and
// narrowing both work within 128-bit blocks, so the order is restored.
HWY_INLINE auto bf16_as_int16(const std::byte* stored, size_t step, size_t word, size_t column) {
  const auto weights = load_as(kU16, stored_word(stored, step, word, column));
  const auto low = hn::BitCast(kF32, hn::InterleaveLower(kU16, hn::Zero(kU16), weights));
  const auto high = hn::BitCast(kF32, hn::InterleaveUpper(kU16, hn::Zero(kU16), weights));
  return hn::ReorderDemote2To(kI16, hn::NearestIntInRange(kI32, low),
                              hn::NearestIntInRange(kI32, high));
}

}  // namespace amx::AMX_BACKEND
