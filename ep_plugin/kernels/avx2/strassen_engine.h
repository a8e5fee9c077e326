// int16 products with one level of Strassen's algorithm: seven half-size products do the work of
// eight. In integers that is exact: the operands' sums fit int16 (kInt16Limit), and what wraps
// around in int32 wraps back. So a row's result still owes nothing to the row it is paired with.
//
// The halves are: even and odd rows; the first and last 16 inputs of each step; a panel's two
// tiles.
#pragma once

#include "kernels/common/encodings.h"
#include "kernels/common/integer_engine.h"

namespace amx::avx2 {

// The parameters are those of IntegerEngine.
template <class Instruction, auto load_weights>
struct StrassenEngine : EngineOf<Int16Encoding, int32_t, 12> {
  // One product. Its 6 x 2 sums, two weights, the word and a temporary fill the 16 registers.
  struct Half {
    static constexpr size_t kRows = 6;
    static constexpr size_t kWords = kTileRows / 2;
  };

  static constexpr size_t kPlanes = 7;
  static constexpr size_t kPauses = kPlanes;
  static constexpr size_t kStripStepBytes = Half::kRows * kVectorBytes;
  static constexpr size_t kPanelStepBytes = Half::kWords * kTileRowBytes;

  static AMX_KERNEL void arrange(const std::byte* strip, size_t rows, size_t steps,
                                 std::byte* out) {
    for (size_t step = 0; step < steps; ++step) {
      for (size_t row = 0; row < rows; row += 2) {
        const auto part = [&](size_t i, size_t half) {
          const std::byte* from =
              strip + (step * kRows + row + i) * kTileRowBytes + half * kVectorBytes;
          return row + i < rows ? load_as(kI16, from) : hn::Zero(kI16);
        };
        const auto a11 = part(0, 0), a12 = part(0, 1), a21 = part(1, 0), a22 = part(1, 1);
        store_planes(out + step * kStripStepBytes + row / 2 * kVectorBytes, steps * kStripStepBytes,
                     a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22);
      }
    }
  }

  static AMX_KERNEL void stage(const std::byte* stored, size_t steps, std::byte* out) {
    for (size_t step = 0; step < steps; ++step) {
#pragma GCC unroll 4
      for (size_t vector = 0; vector < 2 * Half::kWords; ++vector, out += kVectorBytes) {
        const auto part = [&](size_t half, size_t tile) {
          return load_weights(stored, step, half * Half::kWords + vector / 2,
                              tile * kTileColumns + vector % 2 * kLanes);
        };
        const auto b11 = part(0, 0), b12 = part(0, 1), b21 = part(1, 0), b22 = part(1, 1);
        store_planes(out, steps * kPanelStepBytes, b11 + b22, b11, b12 - b22, b21 - b11, b22,
                     b11 + b12, b21 + b22);
      }
    }
  }

  static void multiply(const Block<Sum>& block, Lookahead& lookahead) {
    if (block.first_use) stage(block.stored, block.steps, block.staged);
    with_constant<Half::kRows>(ceil_div(block.rows, 2),
                               [&](auto pairs) { multiply_pairs<pairs>(block, lookahead); });
  }

 private:
  template <class... Vectors>
  static HWY_INLINE void store_planes(std::byte* out, size_t plane_bytes, Vectors... vectors) {
    ((store_bytes(vectors, out), out += plane_bytes), ...);
  }

  template <size_t kPairs>
  static AMX_KERNEL void multiply_pairs(const Block<Sum> block, Lookahead& shared_lookahead) {
    Lookahead lookahead = shared_lookahead;  // in registers
    Ints products[kPlanes][2 * kPairs];
#pragma GCC unroll 1
    for (size_t plane = 0; plane < kPlanes; ++plane) {
      Ints sums[2 * kPairs] = {};
      const std::byte* panel = block.staged + plane * block.steps * kPanelStepBytes;
      const auto weights = [=](size_t step, size_t word, size_t i) {
        return load_as(kI32,
                       panel + step * kPanelStepBytes + word * kTileRowBytes + i * kVectorBytes);
      };
      add_products<Half::kRows, Half::kWords, Instruction>(
          block.strip + plane * block.strip_plane_bytes, weights, block.steps, sums, lookahead);
#pragma GCC unroll 16
      for (size_t i = 0; i < 2 * kPairs; ++i) products[plane][i] = sums[i];
    }
    shared_lookahead = lookahead;

    for (size_t i = 0; i < 2 * kPairs; ++i) {
      const auto m = [&](size_t number) { return products[number - 1][i]; };
      const auto put = [&](size_t row, size_t tile, Ints value) {
        block.put(i / 2 * 2 + row, tile * kTileColumns + i % 2 * kLanes, value);
      };
      put(0, 0, m(1) + m(4) - m(5) + m(7));
      put(0, 1, m(3) + m(5));
      put(1, 0, m(2) + m(4));
      put(1, 1, m(1) - m(2) + m(3) + m(6));
    }
  }
};

}  // namespace amx::avx2
