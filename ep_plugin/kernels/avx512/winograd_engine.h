// int16 products that keep the adders busy too. Zen 4 multiplies on two of its four vector pipes,
// and adds on all. Winograd's inner product trades one multiply for two adds:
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
    RowScale scale = Int16Encoding::encode(row, depth, out, stride);
    constexpr hn::Half<decltype(kI32)> kSums;
    constexpr hn::Half<decltype(kI16)> kWords;
    auto terms = hn::Zero(kSums);
    for (size_t step = 0; step < depth / kStepInputs; ++step, out += stride) {
      const auto words = load_as(kI16, out);
      terms += hn::WidenMulPairwiseAdd(kSums, hn::LowerHalf(words), hn::UpperHalf(kWords, words));
    }
    scale.offset = hn::ReduceSum(kSums, hn::IfThenElseZero(hn::FirstN(kSums, kPairs), terms));
    return scale;
  }
};

// `convert` is that of IntegerEngine. 8 x 2 sums and three words' weights leave enough registers.
template <auto convert>
struct WinogradEngine : EngineOf<WinogradEncoding, int32_t, 8> {
  static constexpr size_t kPasses = 1;
  // A staged piece ends with its columns' terms, and may be as short as one step.
  static constexpr size_t kPanelStepBytes = kStepBytes + 2 * kVectorBytes;

  static void multiply(const Block<Sum>& block, Lookahead& lookahead) {
    with_constant<kRows>(block.rows, [&](auto rows) {
      block.first_use ? multiply_rows<rows, true>(block, lookahead)
                      : multiply_rows<rows, false>(block, lookahead);
    });
  }

 private:
  // The asm is volatile, so that adds and multiplies reach the scheduler evenly mixed.
  static HWY_INLINE void add_pair(Ints& sum, Ints a0, Ints a1, Ints b0, Ints b1) {
    __m512i left;
    __m512i right;
    asm volatile(
        "vpaddw %[b1], %[a0], %[left]\n\t"
        "vpaddw %[b0], %[a1], %[right]\n\t"
        "vpdpwssd %[left], %[right], %[sum]"
        : [sum] "+v"(sum.raw), [left] "=&v"(left), [right] "=v"(right)
        : [a0] "v"(a0.raw), [a1] "v"(a1.raw), [b0] "v"(b0.raw), [b1] "v"(b1.raw));
  }

  // The multiply broadcasts the word itself: this loop is nearly bound by its instruction count.
  static HWY_INLINE void add_single(Ints& sum, const std::byte* a, Ints b) {
    using Word = std::byte[sizeof(int32_t)];
    asm volatile("vpdpwssd %[a]%{1to16%}, %[b], %[sum]"
                 : [sum] "+v"(sum.raw)
                 : [a] "m"(*reinterpret_cast<const Word*>(a)), [b] "v"(b.raw));
  }

  static HWY_INLINE void add_term(Ints& term, Ints b0, Ints b1) {
    asm("vpdpwssd %1, %2, %0" : "+v"(term.raw) : "v"(b0.raw), "v"(b1.raw));
  }

  template <size_t kCount, bool kFirstUse>
  static AMX_KERNEL void multiply_rows(const Block<Sum>& shared_block,
                                       Lookahead& shared_lookahead) {
    const Block<Sum> block = shared_block;  // These two stay in registers.
    Lookahead lookahead = shared_lookahead;
    Ints sums[kCount][2] = {};
    Ints terms[2] = {};

    for (size_t step = 0; step < block.steps; ++step) {
      const auto a = [&](size_t row, size_t word) {
        return block.strip + step * kStripStepBytes + row * kTileRowBytes + word * sizeof(int32_t);
      };
      const auto b = [&](size_t word) {
        return std::array{weights_at<convert, kFirstUse>(block, step, word, 0),
                          weights_at<convert, kFirstUse>(block, step, word, kLanes)};
      };
      // A turn takes one of the single words, and a pair while there are any.
#pragma GCC unroll 8
      for (size_t turn = 0; turn < kTileRows - 2 * kPairs; ++turn) {
        const bool paired = turn < kPairs;
        const size_t single = kPairs + turn / 2 + turn % 2 * kPartner;
        const auto b0 = paired ? b(turn) : std::array<Ints, 2>();
        const auto b1 = paired ? b(turn + kPartner) : std::array<Ints, 2>();
        const auto b2 = b(single);
        if (kFirstUse && paired) {
          add_term(terms[0], b0[0], b1[0]);
          add_term(terms[1], b0[1], b1[1]);
        }
#pragma GCC unroll 8
        for (size_t row = 0; row < kCount; ++row) {
          if (paired) {
            const Ints a0 = broadcast_word(a(row, turn));
            const Ints a1 = broadcast_word(a(row, turn + kPartner));
            add_pair(sums[row][0], a0, a1, b0[0], b1[0]);
            add_pair(sums[row][1], a0, a1, b0[1], b1[1]);
          }
          add_single(sums[row][0], a(row, single), b2[0]);
          add_single(sums[row][1], a(row, single), b2[1]);
        }
      }
      lookahead();
    }

#pragma GCC unroll 2
    for (size_t i = 0; i < 2; ++i) {
      std::byte* kept = block.staged + block.steps * kStepBytes + i * kVectorBytes;
      if constexpr (kFirstUse) store_bytes(terms[i], kept);
      const Ints term = load_as(kI32, kept);
#pragma GCC unroll 8
      for (size_t row = 0; row < kCount; ++row) block.put(row, i * kLanes, sums[row][i] - term);
    }
    shared_lookahead = lookahead;
  }
};

}  // namespace amx::avx512
