// int16 products with one level of Strassen's algorithm: seven half-size products do the work of
// eight. In integers that is exact: the operands' sums fit int16 (kInt16Limit), and what wraps
// around in int32 wraps back. So a row's result still owes nothing to the row it is paired with.
//
// The halves are: even and odd rows; the first and last 16 inputs of each step; a panel's two
// tiles.
#pragma once

#include <type_traits>

#include "kernels/common/encodings.h"
#include "kernels/common/integer_engine.h"

namespace amx::AMX_BACKEND {

// A product is one tile wide, and each broadcast word must meet two vectors: with only one, the
// core cannot issue the loads and the arithmetic together. On AVX2 a tile's row is two vectors.
struct NarrowTileRow {
  using Word = int32_t;

  // Vector i of a word's two, from load(stored word, first column).
  static auto vector(const auto& load, size_t word, size_t i) { return load(word, i * kLanes); }

  // From a row's two vectors of sums, vector i of its columns.
  static HWY_INLINE Ints columns(const Ints* sums, size_t i) { return sums[i]; }
};

// On AVX-512 it is one vector. So words are twice as long, and each column has two lanes.
struct WideTileRow {
  using Word = int64_t;

  static auto vector(const auto& load, size_t word, size_t i) {
    const Ints low = hn::BitCast(kI32, load(2 * word, 0));
    const Ints high = hn::BitCast(kI32, load(2 * word + 1, 0));
    return hn::BitCast(kI16, i == 0 ? hn::InterleaveWholeLower(kI32, low, high)
                                    : hn::InterleaveWholeUpper(kI32, low, high));
  }

  static HWY_INLINE Ints columns(const Ints* sums, size_t /*i*/) {
    const Ints low = in_register(sums[0]);
    const Ints high = in_register(sums[1]);
    return hn::ConcatEven(kI32, high, low) + hn::ConcatOdd(kI32, high, low);
  }
};

using TileRow = std::conditional_t<kLanes == kTileColumns, WideTileRow, NarrowTileRow>;

// The parameters are those of an IntegerEngine for one of the seven products.
template <size_t kHalfRows, class Instruction, auto load_weights>
struct StrassenEngine : EngineOf<Int16Encoding, int32_t, 2 * kHalfRows> {
  struct Half {
    static constexpr size_t kMr = kHalfRows;
    static constexpr size_t kRowBytes = kTileRowBytes / 2;
    static constexpr size_t kWords = kRowBytes / sizeof(TileRow::Word);
    static constexpr size_t kVectors = kTileColumns / kLanes;
  };

  static constexpr size_t kPlanes = 7;
  static constexpr size_t kPrefetchesPerStep = kPlanes;
  static constexpr size_t kStripStepBytes = Half::kMr * Half::kRowBytes;
  static constexpr size_t kPanelStepBytes = Half::kWords * 2 * kVectorBytes;

  static AMX_KERNEL void arrange(const std::byte* strip, size_t rows, size_t steps,
                                 std::byte* out) {
    constexpr hn::CappedTag<int16_t, Half::kRowBytes / sizeof(int16_t)> kHalfRow;
    for (size_t step = 0; step < steps; ++step) {
      for (size_t row = 0; row < rows; row += 2) {
        const auto part = [&](size_t i, size_t half) {
          const std::byte* from =
              strip + (step * 2 * Half::kMr + row + i) * kTileRowBytes + half * Half::kRowBytes;
          return row + i < rows ? load_as(kHalfRow, from) : hn::Zero(kHalfRow);
        };
        const auto a11 = part(0, 0), a12 = part(0, 1), a21 = part(1, 0), a22 = part(1, 1);
        store_planes(out + step * kStripStepBytes + row / 2 * Half::kRowBytes,
                     steps * kStripStepBytes, a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11,
                     a12 - a22);
      }
    }
  }

  static AMX_KERNEL void stage(const std::byte* stored, size_t steps, std::byte* out) {
    for (size_t step = 0; step < steps; ++step) {
#pragma GCC unroll 4
      for (size_t vector = 0; vector < 2 * Half::kWords; ++vector, out += kVectorBytes) {
        const auto part = [&](size_t half, size_t tile) {
          const auto load = [&](size_t word, size_t column) {
            return load_weights(stored, step, word, tile * kTileColumns + column);
          };
          return TileRow::vector(load, half * Half::kWords + vector / 2, vector % 2);
        };
        const auto b11 = part(0, 0), b12 = part(0, 1), b21 = part(1, 0), b22 = part(1, 1);
        store_planes(out, steps * kPanelStepBytes, b11 + b22, b11, b12 - b22, b21 - b11, b22,
                     b11 + b12, b21 + b22);
      }
    }
  }

  static void micro_kernel(const Block<int32_t>& block, WeightPrefetcher& prefetcher) {
    if (block.first_use) stage(block.stored, block.steps, block.staged);
    with_constant<Half::kMr>(ceil_div(block.rows, 2),
                             [&](auto pairs) { multiply_pairs<pairs>(block, prefetcher); });
  }

 private:
  template <class... Vectors>
  static HWY_INLINE void store_planes(std::byte* out, size_t plane_bytes, Vectors... vectors) {
    ((store_bytes(vectors, out), out += plane_bytes), ...);
  }

  template <size_t kPairs>
  static AMX_KERNEL void multiply_pairs(const Block<int32_t> block,
                                        WeightPrefetcher& shared_prefetcher) {
    WeightPrefetcher prefetcher = shared_prefetcher;  // in registers
    constexpr size_t kSums = Half::kVectors * kPairs;
    Ints products[kPlanes][kSums];
#pragma GCC unroll 1
    for (size_t plane = 0; plane < kPlanes; ++plane) {
      Ints sums[2 * kPairs] = {};
      const std::byte* panel = block.staged + plane * block.steps * kPanelStepBytes;
      const auto weights = [=](size_t step, size_t word, size_t i) {
        return load_as(kI32, panel + step * kPanelStepBytes + (2 * word + i) * kVectorBytes);
      };
      add_products<Half::kMr, Half::kWords, Instruction, TileRow::Word>(
          block.strip + plane * block.strip_plane_bytes, weights, block.steps, sums, prefetcher);
#pragma GCC unroll 16
      for (size_t i = 0; i < kSums; ++i) {
        products[plane][i] = TileRow::columns(sums + i / Half::kVectors * 2, i % Half::kVectors);
      }
    }
    shared_prefetcher = prefetcher;

    for (size_t i = 0; i < kSums; ++i) {
      const auto m = [&](size_t number) { return products[number - 1][i]; };
      const auto put = [&](size_t row, size_t tile, Ints value) {
        block.put(i / Half::kVectors * 2 + row, tile * kTileColumns + i % Half::kVectors * kLanes,
                  value);
      };
      put(0, 0, m(1) + m(4) - m(5) + m(7));
      put(0, 1, m(3) + m(5));
      put(1, 0, m(2) + m(4));
      put(1, 1, m(1) - m(2) + m(3) + m(6));
    }
  }
};

}  // namespace amx::AMX_BACKEND
