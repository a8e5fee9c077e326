// The engines of the x86 vector back ends. Each 32-bit word of a row holds two int16 or four int8
// inputs; it is broadcast, and meets a tile row that holds the same inputs of 16 columns.
#pragma once

#include <cstring>

#include "kernels/common/encodings.h"
#include "kernels/common/engine.h"

namespace amx::AMX_BACKEND {

// Instruction::multiply_add(sum0, sum1, word, weights0, weights1) adds the words' dot products.
template <size_t kStripRows, class Instruction>
struct IntegerEngine : VectorEngine {
  using Sum = int32_t;
  static constexpr size_t kRows = kStripRows;
  static constexpr size_t kPasses = kPanelColumns / (2 * kLanes);

  static void multiply(const Block<Sum>& block, Lookahead& lookahead) {
    with_constant<kRows>(block.rows, [&](auto rows) { multiply_rows<rows>(block, lookahead); });
  }

 private:
  template <size_t kCount>
  static HWY_NOINLINE void multiply_rows(const Block<Sum> block, Lookahead& shared_lookahead) {
    Lookahead lookahead = shared_lookahead;  // in registers
    for (size_t column = 0; column < kPanelColumns; column += 2 * kLanes) {
      const auto place = [&](size_t i) {
        return block.sums + i / 2 * block.stride + column + i % 2 * kLanes;
      };
      Ints sums[2 * kCount];
      unrolled<2 * kCount>(
          [&](auto i) { sums[i] = block.accumulate ? hn::LoadU(kI32, place(i)) : hn::Zero(kI32); });

      const std::byte* strip = block.strip;
      const std::byte* panel = block.panel + offset_in_step(column);
      for (size_t step = 0; step < block.steps; ++step) {
#pragma GCC unroll 16
        for (size_t word = 0; word < kTileRows; ++word) {
          const Ints low = load_as(kI32, panel + word * kTileRowBytes);
          const Ints high = load_as(kI32, panel + word * kTileRowBytes + offset_in_step(kLanes));
          unrolled<kCount>([&](auto row) {
            int32_t inputs = 0;
            std::memcpy(&inputs, strip + row * kTileRowBytes + word * sizeof inputs, sizeof inputs);
            Instruction::multiply_add(sums[2 * row], sums[2 * row + 1], hn::Set(kI32, inputs), low,
                                      high);
          });
        }
        strip += kRows * kTileRowBytes;
        panel += kStepBytes;
        lookahead();
      }
      unrolled<2 * kCount>([&](auto i) { hn::StoreU(sums[i], kI32, place(i)); });
    }
    shared_lookahead = lookahead;
  }
};

// int16 products on bf16 weights. Packing has scaled them already, so rounding is all that is left.
template <size_t kStripRows, class Instruction>
struct Int16Engine : IntegerEngine<kStripRows, Instruction> {
  using Encoding = Int16Encoding;

  static void stage(const std::byte* stored, size_t steps, std::byte* out) {
    const auto rounded = [](auto bits) {
      return hn::BitCast(kU32, hn::BitCast(kF32, bits) + splat(kRoundingBias));
    };
#pragma GCC unroll 4
    for (size_t byte = 0; byte < steps * kStepBytes; byte += kVectorBytes) {
      const auto pairs = load_as(kU32, stored + byte);
      const auto even = rounded(hn::ShiftLeft<16>(pairs));
      const auto odd = hn::ShiftLeft<16>(rounded(pairs & hn::Set(kU32, 0xffff0000)));
      store_bytes(hn::OddEven(hn::BitCast(kU16, odd), hn::BitCast(kU16, even)), out + byte);
    }
  }
};

}  // namespace amx::AMX_BACKEND
