// int16 products that keep the adders busy too. Zen 4 and 5 multiply on two of their four vector
// pipes, and add on all. Winograd's inner product trades one multiply for two adds:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to the row alone and to the column alone, so each is summed once. With
// two words in three paired like this, multiplies and adds are as many, and all four pipes are
// full.
//
// In integers it is exact: a + b fits int16 (kInt16Limit), and what wraps around in int32 wraps
// back.
#pragma once

#include <array>

#include "kernels/common/encodings.h"
#include "kernels/common/integer_engine.h"

namespace amx::avx512 {

// Of a step's 16 words, each of the first five is paired with the one eight further on.
inline constexpr size_t kPairs = 5;
inline constexpr size_t kPartner = kTileRows / 2;

// Its offset is the row's term.
struct WinogradEncoding : Int16Encoding {
  static AMX_KERNEL RowScale encode(float* row, size_t depth, std::byte* out, size_t stride) {
    constexpr hn::Half<decltype(kI32)> kSums;
    constexpr hn::Half<decltype(kI16)> kWords;
    auto terms = hn::Zero(kSums);
    RowScale scale = Int16Encoding::encode(row, depth, out, stride, [&](auto words) {
      terms += hn::WidenMulPairwiseAdd(kSums, hn::LowerHalf(words), hn::UpperHalf(kWords, words));
    });
    scale.offset = hn::ReduceSum(kSums, hn::IfThenElseZero(hn::FirstN(kSums, kPairs), terms));
    return scale;
  }
};

// `convert` is that of IntegerEngine. 8 x 2 sums and three words' weights leave enough registers.
template <auto convert>
struct WinogradEngine : EngineOf<WinogradEncoding, int32_t, 8> {
  static constexpr size_t kPrefetchesPerStep =
      2;  // Longer bursts of prefetches cost 10% at 32 rows.
  // A staged piece ends with its columns' terms, and may be as short as one step.
  static constexpr size_t kPanelStepBytes = kStepBytes + 2 * kVectorBytes;

  static void micro_kernel(const Block<Sum>& block, WeightPrefetcher& prefetcher) {
    with_constant<kMr>(block.rows, [&](auto rows) {
      block.first_use ? multiply_rows<rows, true>(block, prefetcher)
                      : multiply_rows<rows, false>(block, prefetcher);
    });
  }

 private:
  // A turn takes one of a step's single words, and a pair while there are any.
  static constexpr size_t kTurns = kTileRows - 2 * kPairs;

  using Two = std::array<Ints, 2>;  // a panel's two vectors

  // The asm is volatile, so that adds and multiplies reach the scheduler evenly mixed.
  static HWY_INLINE void add_pair(Two& sums, Ints a0, Ints a1, Two b0, Two b1) {
    __m512i left;
    __m512i right;
    asm volatile(
        "vpaddw %[b10], %[a0], %[left]\n\t"
        "vpaddw %[b00], %[a1], %[right]\n\t"
        "vpdpwssd %[left], %[right], %[sum0]\n\t"
        "vpaddw %[b11], %[a0], %[left]\n\t"
        "vpaddw %[b01], %[a1], %[right]\n\t"
        "vpdpwssd %[left], %[right], %[sum1]"
        :
        [sum0] "+v"(sums[0].raw), [sum1] "+v"(sums[1].raw), [left] "=&v"(left), [right] "=&v"(right)
        : [a0] "v"(a0.raw), [a1] "v"(a1.raw), [b00] "v"(b0[0].raw), [b01] "v"(b0[1].raw),
          [b10] "v"(b1[0].raw), [b11] "v"(b1[1].raw));
  }

  static HWY_INLINE void add_product(Ints& sum, Ints a, Ints b) {
    asm volatile("vpdpwssd %1, %2, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }

  template <size_t kCount, bool kFirstUse>
  static AMX_KERNEL void multiply_rows(const Block<Sum>& shared_block,
                                       WeightPrefetcher& shared_prefetcher) {
    const Block<Sum> block = shared_block;  // These two stay in registers.
    WeightPrefetcher prefetcher = shared_prefetcher;
    Two sums[kCount] = {};
    Ints terms[2] = {};

    for (size_t step = 0; step < block.steps; ++step) {
      const auto a = [&](size_t row, size_t word) {
        return broadcast_word(block.strip + step * kStripStepBytes + row * kTileRowBytes +
                              word * sizeof(int32_t));
      };
      const auto b = [&](size_t word) {
        return std::array{weights_at<convert, kFirstUse>(block, step, word, 0),
                          weights_at<convert, kFirstUse>(block, step, word, kLanes)};
      };
#pragma GCC unroll 8
      for (size_t turn = 0; turn < kTurns; ++turn) {
        const bool paired = turn < kPairs;
        const size_t single = kPairs + turn / 2 + turn % 2 * kPartner;
        const auto b0 = paired ? b(turn) : Two();
        const auto b1 = paired ? b(turn + kPartner) : Two();
        const auto b2 = b(single);
        if (kFirstUse && paired) {
          add_product(terms[0], b0[0], b1[0]);
          add_product(terms[1], b0[1], b1[1]);
        }
#pragma GCC unroll 8
        for (size_t row = 0; row < kCount; ++row) {
          if (paired) add_pair(sums[row], a(row, turn), a(row, turn + kPartner), b0, b1);
          // One broadcast for both: with one in each multiply, Zen 5 is bound by its loads.
          const Ints a2 = a(row, single);
          add_product(sums[row][0], a2, b2[0]);
          add_product(sums[row][1], a2, b2[1]);
        }
        if ((turn + 1) % (kTurns / kPrefetchesPerStep) == 0) prefetcher();
      }
    }

#pragma GCC unroll 2
    for (size_t i = 0; i < 2; ++i) {
      std::byte* kept = block.staged + block.steps * kStepBytes + i * kVectorBytes;
      if constexpr (kFirstUse) store_bytes(in_register(terms[i]), kept);
      const Ints term = load_as(kI32, kept);
#pragma GCC unroll 8
      for (size_t row = 0; row < kCount; ++row) {
        block.put(row, i * kLanes, in_register(sums[row][i]) - term);
      }
    }
    shared_prefetcher = prefetcher;
  }
};

}  // namespace amx::avx512
