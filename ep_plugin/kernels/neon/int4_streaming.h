// int4 weights for very few rows. Arm multiplies whole vectors at a quarter of the rate of its dot
// products, so expanding the weights would take longer than their trip from memory. Here the codes
// themselves meet the inputs, and a group's scale and shift are applied to their sum. That is exact
// in integers, and packing keeps every weight within int8, so the bits are the same.
#pragma once

#include <arm_neon.h>

#include "kernels/portable/streaming.h"

namespace amx::AMX_BACKEND {

// With more, expanding the weights once costs less than scaling each row's sums.
inline constexpr size_t kMostRowsForCodes = 4;

// Engine::words_of(strip, row, word) is a vector of a row's words. Engine::add_product<kWord>(sum,
// codes, words) multiplies one of them by four columns.
template <class Engine, size_t kRows>
class Int4Streaming {
 public:
  static AMX_KERNEL void run(const Block<int32_t> block, const std::byte* next) {
    StreamPrefetcher<kGroups * kTileColumns / kLanes> prefetcher(block.stored, next,
                                                                 kInt4StepBytes);
    clear_unless_accumulating(block, kRows);
    for (size_t step = 0; step < block.steps; ++step) {
      const std::byte* stored = block.stored + step * kInt4StepBytes;
      unrolled<kGroups>([&](auto group) {
        Inputs rows[kRows];
        unrolled<kRows>([&](auto row) {
          rows[row] = inputs_of(block.strip + step * Engine::kStripStepBytes, row, group);
        });
#pragma GCC unroll 1
        for (size_t column = 0; column < kTileColumns; column += kLanes) {
          prefetcher.template advance<kInt4StepBytes>();
          add_group<group>(rows, stored + offset_in_step(column), block.sums + column,
                           block.stride);
        }
      });
    }
  }

 private:
  static constexpr size_t kGroups = kTileRows / kInt4GroupWords;
  static constexpr int kZeroCode = 8;
  static constexpr int kZeroShift = 7;
  static_assert(Int4Group{.scale = 1, .shift = kZeroShift}.weight(kZeroCode) == 0 &&
                Int4Group{.scale = 0, .shift = kZeroShift}.weight(0) == 0);

  // One group of a row.
  struct Inputs {
    Ints words[kInt4GroupWords / kLanes];
    Ints sum;  // in every lane
  };

  static Inputs inputs_of(const std::byte* strip, size_t row, size_t group) {
    const Ints first = Engine::words_of(strip, row, group * kInt4GroupWords);
    const Ints second = Engine::words_of(strip, row, group * kInt4GroupWords + kLanes);
    const int16x8_t sums =
        vpadalq_s8(vpaddlq_s8(hn::BitCast(kI8, first).raw), hn::BitCast(kI8, second).raw);
    return {{first, second}, hn::Set(kI32, vaddlvq_s16(sums))};
  }

  template <int kIndex>
  static Ints nibble(Ints words) {
    return hn::ShiftRight<4 * kIndex>(words) & hn::Set(kI32, 0x0f);
  }

  // For one vector of columns in each of the two tiles.
  template <size_t kGroup>
  static void add_group(const Inputs* rows, const std::byte* stored, int32_t* sums, size_t stride) {
    Ints products[kRows][2];
    unrolled<kRows>([&](auto row) {
      products[row][0] = products[row][1] = rows[row].sum * hn::Set(kI32, -kZeroCode);
    });
    unrolled<kInt4GroupWords>([&](auto word) {
      constexpr size_t kWord = word;
      const auto both =
          load_as(kU8, stored + (1 + kGroup * kInt4GroupWords + kWord) * kTileRowBytes);
      const Ints codes[2] = {hn::BitCast(kI32, both & hn::Set(kU8, 0x0f)),
                             hn::BitCast(kI32, hn::ShiftRight<4>(both))};
      unrolled<2 * kRows>([&](auto i) {
        Ints& product = products[i / 2][i % 2];
        product = Engine::template add_product<kWord % kLanes>(product, codes[i % 2],
                                                               rows[i / 2].words[kWord / kLanes]);
      });
    });

    const Ints groups = load_as(kI32, stored);
    unrolled<2>([&](auto tile) {
      constexpr int kByte = offset_of_int4_group(tile * kTileColumns, kGroup * kInt4GroupInputs);
      const Ints scale = nibble<2 * kByte>(groups);
      const Ints shift = nibble<2 * kByte + 1>(groups) - hn::Set(kI32, kZeroShift);
      unrolled<kRows>([&](auto row) {
        int32_t* place = sums + row * stride + tile * kTileColumns;
        const Ints shifted = hn::MulAdd(shift, rows[row].sum * hn::Set(kI32, Int4Group::kShiftUnit),
                                        hn::LoadU(kI32, place));
        hn::StoreU(hn::MulAdd(scale, products[row][tile], shifted), kI32, place);
      });
    });
  }
};

// Does nothing, and returns false, unless the block is one for this kernel.
template <class Engine>
bool stream_codes(const Block<int32_t>& block, WeightFormat format, const std::byte* next) {
  if (format != WeightFormat::kInt4 || block.rows > kMostRowsForCodes) return false;
  with_constant<kMostRowsForCodes>(
      block.rows, [&](auto rows) { Int4Streaming<Engine, rows>::run(block, next); });
  return true;
}

}  // namespace amx::AMX_BACKEND
