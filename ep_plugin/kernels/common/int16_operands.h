// The operands of attention in int16, and how they are rounded. Prefill and decoding share them.
//
// No int32 sum can overflow. A key's norm times a query's is under 2^31, and so is a value's
// largest element times the sum of a query's probabilities in one block of keys.
#pragma once

#include <bit>
#include <vector>

#include "kernels/common/channel_balance.h"
#include "kernels/common/math.h"

namespace amx::AMX_BACKEND::int16 {

inline constexpr float kLargest = 32600;  // an element
inline constexpr float kNorm = 46000;     // of a query or a key
inline constexpr float kTotal = 65000;    // of a query's probabilities
inline constexpr float kTiny = 0x1p-80F;  // keeps reciprocals finite

HWY_INLINE Ints get(const int32_t* from) { return hn::LoadU(kI32, from); }
HWY_INLINE void put(Ints words, int32_t* to) { hn::StoreU(words, kI32, to); }

// Each lane becomes a word of two int16.
HWY_INLINE Ints pair(Floats even, Floats even_factor, Floats odd, Floats odd_factor) {
  const Ints low = hn::BitCast(kI32, hn::MulAdd(even, even_factor, splat(kRoundingBias)));
  const Ints high = hn::BitCast(kI32, hn::MulAdd(odd, odd_factor, splat(kRoundingBias)));
  return hn::BitCast(
      kI32, hn::OddEven(hn::BitCast(kI16, hn::ShiftLeft<16>(high)), hn::BitCast(kI16, low)));
}

// The lanes of `first` and then those of `second`, as int16.
HWY_INLINE Ints consecutive(Floats first, Floats second, Floats factor) {
  const auto low = hn::BitCast(kI16, hn::MulAdd(first, factor, splat(kRoundingBias)));
  const auto high = hn::BitCast(kI16, hn::MulAdd(second, factor, splat(kRoundingBias)));
  return hn::BitCast(kI32, hn::ConcatEven(kI16, high, low));
}

HWY_INLINE Floats probability_scale(Floats largest, Floats total) {
  return hn::Max(largest * splat(1 / kLargest), total * splat(1 / kTotal));
}

// A head's size, in whole vectors.
struct Shape {
  size_t size;
  size_t channels = round_up(size, kLanes);
  size_t key_words = round_up(size, 2 * kLanes) / 2;

  size_t bytes(size_t tokens) const {
    return tokens * (2 + key_words + channels / 2) * sizeof(float);
  }
};

// The keys and values of `count` tokens, a multiple of kLanes, in shape.bytes(count) of memory.
struct Tokens {
  Shape shape;
  size_t count;
  std::byte* memory;

  float* key_scales() const { return reinterpret_cast<float*>(memory); }
  float* value_scales() const { return key_scales() + count; }
  // [key][pair of channels]
  int32_t* key_word(size_t key, size_t word) const {
    return reinterpret_cast<int32_t*>(memory) + 2 * count + key * shape.key_words + word;
  }
  // [vector of channels][pair of keys][channel]
  int32_t* value_word(size_t key, size_t channel) const {
    return key_word(count, (channel / kLanes * count / 2 + key / 2) * kLanes + channel % kLanes);
  }
};

class TokenEncoder {
 public:
  TokenEncoder(Scratch& scratch, const Shape& shape, const ChannelBalance& balance)
      : shape_(shape),
        balance_(balance),
        balanced_(scratch.take<float>(2 * shape.key_words * kLanes)) {
    std::fill(balanced_ + shape.channels * kLanes, balanced_ + 2 * shape.key_words * kLanes, 0.0F);
  }

  // The first `count` of `from`, or up to a vector more.
  void encode(const HeadKeys& from, size_t count, const Tokens& to) const {
    for (size_t first = 0; first < count; first += kLanes) {
      encode_keys(from.keys, first, to);
      encode_values(from.values, first, to);
    }
  }

 private:
  // Magnitudes order as their bits do, with NaN on top: so it reaches the result.
  static constexpr auto larger = [](Floats a, Floats b) {
    return hn::BitCast(kF32, hn::Max(hn::BitCast(kU32, a), hn::BitCast(kU32, b)));
  };

  // Lane i of the result combines all lanes of vector i.
  static Floats reduce_each(Floats (&vectors)[kLanes], const auto& combine) {
#pragma GCC unroll 4
    for (size_t count = kLanes / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
      for (size_t i = 0; i < count; ++i) {
        vectors[i] = combine(hn::ConcatEven(kF32, vectors[2 * i + 1], vectors[2 * i]),
                             hn::ConcatOdd(kF32, vectors[2 * i + 1], vectors[2 * i]));
      }
    }
    return vectors[0];
  }

  struct Sizes {
    Floats peak;
    Floats norm;
  };

  // Leaves kLanes rows in balanced_, and measures them together, so that their scales share one
  // square root and one division.
  Sizes balance_rows(HeadRows rows, size_t first, const float* inverse, bool with_norms) const {
    constexpr size_t kRows = 4;
    Floats peaks[kLanes];
    Floats squares[kLanes];
#pragma GCC unroll 1
    for (size_t row = 0; row < kLanes; row += kRows) {
      const auto now = rows.some<kRows>(first + row);
      const auto later = rows.some<kRows>(first + row + kLanes);
      Floats peak[kRows];
      Floats sum[kRows];
      unrolled<kRows>([&](auto i) { peak[i] = splat(kTiny), sum[i] = splat(0); });
      float* to = balanced_ + row * kLanes;
      for_each_slot(shape_.size, [&](auto at) {
        const Floats factor = load(inverse + at.index);
        unrolled<kRows>([&](auto i) {
          prefetch(later[i] + at.index);
          const Floats x = at.load(now[i]) * factor;
          store(x, to + (at.index + i) * kLanes);
          peak[i] = larger(peak[i], hn::Abs(x));
          if (with_norms) sum[i] = hn::MulAdd(x, x, sum[i]);
        });
      });
      unrolled<kRows>([&](auto i) { peaks[row + i] = peak[i], squares[row + i] = sum[i]; });
    }
    return {reduce_each(peaks, larger),
            with_norms ? hn::Sqrt(reduce_each(squares, std::plus())) : splat(0)};
  }

  AMX_KERNEL void encode_keys(const HeadRows& keys, size_t first, Tokens tokens) const {
    const auto [peak, norm] = balance_rows(keys, first, balance_.inverse_keys(), true);
    const Floats scale = larger(norm * splat(1 / kNorm), peak * splat(1 / kLargest));
    store(scale, tokens.key_scales() + first);
    float factors[kLanes];
    store(splat(1) / scale, factors);

    const float* from = balanced_;
    int32_t* to = tokens.key_word(first, 0);
    for (size_t word = 0, words = shape_.key_words; word < words;
         word += kLanes, from += 2 * kLanes * kLanes, to += kLanes) {
      unrolled<kLanes>([&](auto i) {
        put(consecutive(load(from + i * kLanes), load(from + (kLanes + i) * kLanes),
                        splat(factors[i])),
            to + i * words);
      });
    }
  }

  AMX_KERNEL void encode_values(const HeadRows& values, size_t first, Tokens tokens) const {
    const Floats peak = balance_rows(values, first, balance_.inverse_values(), false).peak;
    store(peak * splat(1 / kLargest), tokens.value_scales() + first);
    float factors[kLanes];
    store(splat(kLargest) / peak, factors);

    for (size_t channel = 0; channel < tokens.shape.channels; channel += kLanes) {
      const float* from = balanced_ + channel * kLanes;
      int32_t* to = tokens.value_word(first, channel);
      unrolled<kLanes / 2>([&](auto i) {
        put(pair(load(from + 2 * i * kLanes), splat(factors[2 * i]),
                 load(from + (2 * i + 1) * kLanes), splat(factors[2 * i + 1])),
            to + i * kLanes);
      });
    }
  }

  Shape shape_;
  const ChannelBalance& balance_;
  float* balanced_;  // [vector of channels][row][channel]
};

// The queries of a block of lanes.
template <size_t kQueries>
class QueryEncoder {
  // Rounding moves a score by 1e-5 of the two norms' product, here in bits. Large biases, as Qwen2
  // has, can make that matter.
  static constexpr float kLargestScore = 120;

 public:
  // It adds to `declined` the lanes whose results would not be good enough.
  QueryEncoder(Scratch& scratch, const Shape& shape, const ChannelBalance& balance,
               std::vector<Lane>& declined)
      : balance_(balance),
        declined_(declined),
        channels_(shape.channels),
        q_(scratch.take<int32_t>(shape.key_words * kQueries)) {
    std::fill(q_ + channels_ / 2 * kQueries, q_ + shape.key_words * kQueries, 0);
  }

  const int32_t* words() const { return q_; }  // [pair of channels][lane]
  const float* scales() const { return scales_; }

  // Returns false if it declines them all.
  AMX_KERNEL bool encode(const float* q, std::span<const Lane> lanes) {
    const size_t declined_before = declined_.size();
    const float* sizes = balance_.keys();
    for (size_t lane = 0; lane < lanes.size(); lane += kLanes) {
      const auto at = [&](size_t i) { return load(q + i * kQueries + lane) * splat(sizes[i]); };
      Floats peak = splat(kTiny);
      Floats squares = splat(0);
      for (size_t i = 0; i < channels_; i += 2) {
        const Floats even = at(i);
        const Floats odd = at(i + 1);
        peak = hn::Max(peak, hn::Max(hn::Abs(even), hn::Abs(odd)));
        squares += hn::MulAdd(even, even, odd * odd);
      }
      const Floats scale =
          hn::Max(peak * splat(1 / kLargest), hn::Sqrt(squares) * splat(1 / kNorm));
      store(scale, scales_ + lane);
      const Floats factor = splat(1) / scale;
      for (size_t i = 0; i < channels_; i += 2)
        put(pair(at(i), factor, at(i + 1), factor), q_ + i / 2 * kQueries + lane);

      const auto too_large = hn::Sqrt(squares) * splat(balance_.key_norm()) > splat(kLargestScore);
      const auto in_use = hn::FirstN(kF32, lanes.size() - lane);
      for (uint64_t bits = hn::BitsFromMask(kF32, hn::And(too_large, in_use)); bits != 0;
           bits &= bits - 1)
        declined_.push_back(lanes[lane + std::countr_zero(bits)]);
    }
    return declined_.size() - declined_before < lanes.size();
  }

 private:
  const ChannelBalance& balance_;
  std::vector<Lane>& declined_;
  const size_t channels_;
  int32_t* q_;
  float scales_[kQueries] = {};
};

}  // namespace amx::AMX_BACKEND::int16
