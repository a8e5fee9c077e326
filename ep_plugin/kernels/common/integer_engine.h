// The engine of the x86 vector back ends. Each 32-bit word of a row holds two int16 or four int8
// inputs; it is broadcast, and meets two vectors that hold the same inputs for a column in each
// lane.
#pragma once

#include <cstring>

#include "kernels/common/engine.h"
#include "kernels/common/math.h"

namespace amx::AMX_BACKEND {

// Of one vector, in stored and in staged weights alike.
constexpr size_t offset_in_panel(size_t step, size_t word, size_t column) {
  return step * kStepBytes + word * kTileRowBytes + offset_in_step(column);
}

template <class Word = int32_t>
HWY_INLINE Ints broadcast_word(const std::byte* from) {
  Word word = 0;
  std::memcpy(&word, from, sizeof word);
  return hn::BitCast(kI32, hn::Set(hn::Repartition<Word, decltype(kI32)>(), word));
}

// One vector of what the instruction multiplies. The first strip converts it, with
// convert(stored, step, word, column), and keeps it for the others: its trip from memory then
// overlaps that strip's multiplies.
template <auto convert, bool kFirstUse>
inline Ints weights_at(const Block<int32_t>& block, size_t step, size_t word, size_t column) {
  std::byte* staged = block.staged + offset_in_panel(step, word, column);
  if constexpr (kFirstUse) {
    const Ints weights = hn::BitCast(kI32, convert(block.stored, step, word, column));
    store_bytes(weights, staged);
    return weights;
  } else {
    return load_as(kI32, staged);
  }
}

// Without this after a loop, GCC 12 carries a second copy of each sum through it, and spills.
HWY_INLINE Ints in_register(Ints sum) {
  asm volatile("" : "+v"(sum.raw));
  return sum;
}

// A step of the strip is [kMr][kWords]; weights(step, word, 0 or 1) are the word's two vectors.
// Instruction::multiply_add(sum0, sum1, word, weights0, weights1) adds the words' dot products.
template <size_t kMr, size_t kWords, class Instruction, class Word = int32_t, class Weights,
          size_t kSums>
inline void add_products(const std::byte* strip, const Weights& weights, size_t steps,
                         Ints (&sums)[kSums], auto& prefetcher) {
  constexpr size_t kRowBytes = kWords * sizeof(Word);
  for (size_t step = 0; step < steps; ++step, strip += kMr * kRowBytes) {
#pragma GCC unroll 16
    for (size_t word = 0; word < kWords; ++word) {
      const Ints first = weights(step, word, 0);
      const Ints second = weights(step, word, 1);
#pragma GCC unroll 16
      for (size_t row = 0; row < kSums / 2; ++row) {
        const Ints inputs = broadcast_word<Word>(strip + row * kRowBytes + word * sizeof(Word));
        Instruction::multiply_add(sums[2 * row], sums[2 * row + 1], inputs, first, second);
      }
    }
    prefetcher();
  }
}

template <class Encoding, size_t kMr, class Instruction, auto convert>
struct IntegerEngine : EngineOf<Encoding, int32_t, kMr> {
  static constexpr size_t kPrefetchesPerStep = kPanelColumns / (2 * kLanes);

  static void micro_kernel(const Block<int32_t>& block, auto& prefetcher) {
    with_constant<kMr>(block.rows, [&](auto rows) {
      block.first_use ? multiply_rows<rows, true>(block, prefetcher)
                      : multiply_rows<rows, false>(block, prefetcher);
    });
  }

 private:
  template <size_t kCount, bool kFirstUse>
  static AMX_KERNEL void multiply_rows(const Block<int32_t>& shared_block,
                                       auto& shared_prefetcher) {
    const Block<int32_t> block = shared_block;  // These two stay in registers.
    auto prefetcher = shared_prefetcher;
    for (size_t column = 0; column < kPanelColumns; column += 2 * kLanes) {
      const auto weights = [&](size_t step, size_t word, size_t i) {
        return weights_at<convert, kFirstUse>(block, step, word, column + i * kLanes);
      };
      Ints sums[2 * kCount] = {};
      add_products<kMr, kTileRows, Instruction>(block.strip, weights, block.steps, sums,
                                                prefetcher);
#pragma GCC unroll 32
      for (size_t i = 0; i < 2 * kCount; ++i) block.put(i / 2, column + i % 2 * kLanes, sums[i]);
    }
    shared_prefetcher = prefetcher;
  }
};

// How a vector of stored words becomes an instruction's operands: biased() adds kBias to each int8
// weight, and each word then makes kParts words, of which part() gives one.
template <class Operands>
concept WeightOperands = requires(Ints words, size_t index) {
  { Operands::kFormat } -> std::convertible_to<WeightFormat>;
  { Operands::part(Operands::biased(words), index) } -> std::same_as<Ints>;
};

template <WeightFormat kStoredAs, size_t kWordParts = 1, uint8_t kWeightBias = 0>
struct OperandsOf {
  static constexpr WeightFormat kFormat = kStoredAs;
  static constexpr size_t kParts = kWordParts;
  static constexpr uint8_t kBias = kWeightBias;

  static HWY_INLINE Ints biased(Ints words) {
    return hn::BitCast(kI32, hn::BitCast(kU8, words) + hn::Set(kU8, kBias));
  }
  static HWY_INLINE Ints part(Ints words, size_t /*index*/) { return words; }
};

// Packing has scaled bf16 weights for int16 already, so rounding is all that is left. Widening and
// narrowing both work within 128-bit blocks, so the order is restored.
struct Bf16AsInt16 : OperandsOf<WeightFormat::kBf16> {
  static HWY_INLINE Ints part(Ints words, size_t /*index*/) {
    const auto weights = hn::BitCast(kU16, words);
    const auto low = hn::BitCast(kF32, hn::InterleaveLower(kU16, hn::Zero(kU16), weights));
    const auto high = hn::BitCast(kF32, hn::InterleaveUpper(kU16, hn::Zero(kU16), weights));
    return hn::BitCast(kI32, hn::ReorderDemote2To(kI16, hn::NearestIntInRange(kI32, low),
                                                  hn::NearestIntInRange(kI32, high)));
  }
};

// The `convert` of an engine, whose steps and words are the instruction's and not the stored ones.
template <WeightOperands Operands>
HWY_INLINE auto convert_stored(const std::byte* stored, size_t step, size_t word, size_t column) {
  constexpr size_t kParts = Operands::kParts;
  const size_t index = step % kParts * kTileRows + word;
  const std::byte* from = stored + offset_in_panel(step / kParts, index / kParts, column);
  // The kernels do not read a step's lines in the order that the hardware would foresee, so each
  // line draws the next step's into L1.
  if (kParts == 1 && column % kTileColumns == 0) __builtin_prefetch(from + kStepBytes);
  return hn::BitCast(kI16, Operands::part(Operands::biased(load_as(kI32, from)), word % kParts));
}

}  // namespace amx::AMX_BACKEND
