// Products with BFMMLA and SMMLA, which do twice the work of BFDOT and SDOT. One operand holds two
// words of each of two rows, the other the same words of two columns, and the result their 2 x 2
// sums. Each sum takes its own row's words in order, so it owes nothing to the other row.
#pragma once

#include <arm_neon.h>

#include <array>

#include "kernels/common/engine.h"
#include "kernels/neon/int4_streaming.h"
#include "kernels/portable/streaming.h"

namespace amx::AMX_BACKEND {

struct Bfmmla {
  using Encoding = Bf16Encoding;
  using Sum = float;

  static HWY_INLINE void multiply_add(Floats& sums, Ints rows, Ints columns) {
    sums.raw = vbfmmlaq_f32(sums.raw, vreinterpretq_bf16_s32(rows.raw),
                            vreinterpretq_bf16_s32(columns.raw));
  }
};

struct Smmla {
  using Encoding = Int8Encoding<0>;
  using Sum = int32_t;

  static HWY_INLINE void multiply_add(Ints& sums, Ints rows, Ints columns) {
    sums.raw =
        vmmlaq_s32(sums.raw, vreinterpretq_s8_s32(rows.raw), vreinterpretq_s8_s32(columns.raw));
  }
};

// 12 rows meet 8 columns at a time: 6 x 4 sums, for 10 loads. A step of the strip is
// [depth][pair of rows], and a staged panel is [8 columns][step][depth][pair of columns], where
// depth counts pairs of words.
template <class Instruction>
struct MatrixEngine : EngineOf<typename Instruction::Encoding, typename Instruction::Sum, 12> {
  using Sum = Instruction::Sum;
  static constexpr hn::Repartition<Sum, decltype(kI32)> kSums{};
  using Sums = hn::Vec<decltype(kSums)>;
  static constexpr size_t kRowPairs = MatrixEngine::kMr / 2;
  static constexpr size_t kColumnPairs = 4;
  static constexpr size_t kColumns = 2 * kColumnPairs;
  static constexpr size_t kStepDepth = kTileRows / 2;
  static constexpr size_t kPrefetchesPerStep = kPanelColumns / kColumns;

  static AMX_KERNEL void arrange(const std::byte* strip, size_t rows, size_t steps,
                                 std::byte* out) {
    constexpr size_t kBytes = MatrixEngine::kStripStepBytes;
    for (size_t step = 0; step < steps; ++step, strip += kBytes, out += kBytes) {
      for (size_t row = 0; row < rows; row += 2) {
        for (size_t depth = 0; depth < kStepDepth; depth += 2) {
          const std::byte* from = strip + row * kTileRowBytes + depth / 2 * kVectorBytes;
          const auto [first, second] = exchange_halves(
              load_as(kI32, from),
              row + 1 < rows ? load_as(kI32, from + kTileRowBytes) : hn::Zero(kI32));
          store_bytes(first, out + (depth * kRowPairs + row / 2) * kVectorBytes);
          store_bytes(second, out + ((depth + 1) * kRowPairs + row / 2) * kVectorBytes);
        }
      }
    }
  }

  static void micro_kernel(const Block<Sum>& block, WeightPrefetcher& prefetcher) {
    with_constant<kRowPairs>(ceil_div(block.rows, 2), [&](auto pairs) {
      for (size_t column = 0; column < kPanelColumns; column += kColumns) {
        block.first_use ? multiply_columns<pairs, true>(block, column, prefetcher)
                        : multiply_columns<pairs, false>(block, column, prefetcher);
      }
    });
  }

  static void stream(const Block<Sum>& block, WeightFormat format, const std::byte* next) {
    if constexpr (std::is_integral_v<Sum>) {
      if (stream_codes<MatrixEngine>(block, format, next)) return;
    }
    if (block.accumulate) exchange_sums(block);
    with_constant<kRowPairs>(ceil_div(block.rows, 2), [&](auto pairs) {
      stream_tiles<MatrixEngine, 2 * pairs>(block, format, next);
    });
    exchange_sums(block);
  }

  // The sums are as exchange_sums leaves them.
  template <size_t kRows, size_t kVectors>
  static void add_words(Sums* sums, const std::byte* strip, size_t word, const std::byte* stored) {
    strip += word / 2 * kRowPairs * kVectorBytes;
    unrolled<kStreamedWords / 2>([&](auto depth) {
      std::array<Ints, 2> columns[kVectors];
      unrolled<kVectors>([&](auto i) {
        columns[i] = pair_words(stored + 2 * depth * kTileRowBytes + i * kVectorBytes);
      });
      unrolled<kRows / 2>([&](auto pair) {
        const Ints rows = load_as(kI32, strip + (depth * kRowPairs + pair) * kVectorBytes);
        unrolled<2 * kVectors>([&](auto i) {
          Instruction::multiply_add(sums[(2 * pair + i % 2) * kVectors + i / 2], rows,
                                    columns[i / 2][i % 2]);
        });
      });
    });
  }

  static Ints words_of(const std::byte* strip, size_t row, size_t word) {
    const std::byte* from = strip + (word / 2 * kRowPairs + row / 2) * kVectorBytes;
    return exchange_halves(load_as(kI32, from),
                           load_as(kI32, from + kRowPairs * kVectorBytes))[row % 2];
  }

  // USDOT comes with SMMLA, and takes int4 codes as they lie.
  template <int kWord>
  static HWY_INLINE Ints add_product(Ints sum, Ints codes, Ints words) {
    return Ints(vusdotq_laneq_s32(sum.raw, vreinterpretq_u8_s32(codes.raw),
                                  vreinterpretq_s8_s32(words.raw), kWord));
  }

 private:
  // The lower halves of both, and their upper halves: two rows become two pairs, and back.
  template <class Vector>
  static HWY_INLINE std::array<Vector, 2> exchange_halves(Vector a, Vector b) {
    constexpr hn::DFromV<Vector> kTag;
    constexpr hn::Repartition<int64_t, decltype(kI32)> kHalves;
    const auto x = hn::BitCast(kHalves, a);
    const auto y = hn::BitCast(kHalves, b);
    return {hn::BitCast(kTag, hn::InterleaveLower(kHalves, x, y)),
            hn::BitCast(kTag, hn::InterleaveUpper(kHalves, x, y))};
  }

  // Turns each four columns of two rows into two 2 x 2 sums, or back, in place.
  static AMX_KERNEL void exchange_sums(const Block<Sum>& block) {
    for (size_t row = 0; row < block.rows; row += 2) {
      Sum* upper = block.sums + row * block.stride;
      Sum* lower = upper + block.stride;
      for (size_t i = 0; i < kPanelColumns; i += kLanes) {
        const auto [left, right] =
            exchange_halves(hn::LoadU(kSums, upper + i), hn::LoadU(kSums, lower + i));
        hn::StoreU(left, kSums, upper + i);
        hn::StoreU(right, kSums, lower + i);
      }
    }
  }

  // Four columns of two tile rows become two pairs of columns.
  static HWY_INLINE std::array<Ints, 2> pair_words(const std::byte* stored) {
    const Ints even = load_as(kI32, stored);
    const Ints odd = load_as(kI32, stored + kTileRowBytes);
    return {hn::InterleaveLower(kI32, even, odd), hn::InterleaveUpper(kI32, even, odd)};
  }

  // The first strip pairs the weights' words as it meets them, and keeps them for the others.
  template <bool kFirstUse>
  static void load_columns(const std::byte* tile_row, std::byte* staged, Ints* columns) {
    if constexpr (kFirstUse) {
      unrolled<kColumnPairs / 2>([&](auto i) {
        const auto [left, right] = pair_words(tile_row + i * kVectorBytes);
        columns[2 * i] = left;
        columns[2 * i + 1] = right;
      });
      unrolled<kColumnPairs>([&](auto i) { store_bytes(columns[i], staged + i * kVectorBytes); });
    } else {
      unrolled<kColumnPairs>(
          [&](auto i) { columns[i] = load_as(kI32, staged + i * kVectorBytes); });
    }
  }

  template <size_t kPairs, bool kFirstUse>
  static AMX_KERNEL void multiply_columns(const Block<Sum>& shared_block, size_t column,
                                          WeightPrefetcher& shared_prefetcher) {
    const Block<Sum> block = shared_block;  // These two stay in registers.
    WeightPrefetcher prefetcher = shared_prefetcher;
    // Sums 2i and 2i + 1 hold the same four columns of two rows.
    const auto place = [&](size_t i, size_t row) {
      return block.sums + (i / 2 * 2 + row) * block.stride + column + i % 2 * kLanes;
    };
    static_assert(kColumns == 2 * kLanes);

    Sums sums[kPairs * kColumnPairs];
    unrolled<2 * kPairs>([&](auto i) {
      const auto so_far = [&](size_t row) {
        return block.accumulate ? hn::LoadU(kSums, place(i, row)) : hn::Zero(kSums);
      };
      const auto [left, right] = exchange_halves(so_far(0), so_far(1));
      sums[2 * i] = left;
      sums[2 * i + 1] = right;
    });

    const std::byte* strip = block.strip;
    std::byte* staged = block.staged + column * block.steps * kTileRowBytes;
    for (size_t step = 0; step < block.steps; ++step) {
      const std::byte* tile = block.stored + step * kStepBytes + offset_in_step(column);
#pragma GCC unroll 1
      for (size_t depth = 0; depth < kStepDepth; ++depth) {
        Ints columns[kColumnPairs];
        load_columns<kFirstUse>(tile + 2 * depth * kTileRowBytes, staged, columns);
        unrolled<kPairs>([&](auto pair) {
          const Ints rows = load_as(kI32, strip + pair * kVectorBytes);
          unrolled<kColumnPairs>([&](auto i) {
            Instruction::multiply_add(sums[pair * kColumnPairs + i], rows, columns[i]);
          });
        });
        strip += kRowPairs * kVectorBytes;
        staged += kColumnPairs * kVectorBytes;
      }
      prefetcher();
    }

    unrolled<2 * kPairs>([&](auto i) {
      const auto [upper, lower] = exchange_halves(sums[2 * i], sums[2 * i + 1]);
      hn::StoreU(upper, kSums, place(i, 0));
      hn::StoreU(lower, kSums, place(i, 1));
    });
    shared_prefetcher = prefetcher;
  }
};

}  // namespace amx::AMX_BACKEND
