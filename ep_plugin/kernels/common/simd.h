// Vector vocabulary. Everything under common/ is compiled once for each back end, with its flags
// and inside its own namespace, so that the linker cannot mix two instruction sets.
#pragma once

#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/matrix.h"

#ifndef AMX_BACKEND
#define AMX_BACKEND portable
#endif

// A hot loop, compiled as one piece. Left to its own budget, GCC stops inlining lambdas in a file
// this large, and calls a function for a single instruction. A helper that calls a lambda must not
// be HWY_INLINE, or the lambda may be left out of the piece.
#define AMX_KERNEL __attribute__((noinline, flatten))

namespace amx::AMX_BACKEND {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::CappedTag<float, 16> kF32;
inline constexpr hn::RebindToSigned<decltype(kF32)> kI32;
inline constexpr hn::RebindToUnsigned<decltype(kF32)> kU32;
inline constexpr hn::Repartition<int16_t, decltype(kF32)> kI16;
inline constexpr hn::Repartition<uint16_t, decltype(kF32)> kU16;
inline constexpr hn::Repartition<int8_t, decltype(kF32)> kI8;
inline constexpr hn::Repartition<uint8_t, decltype(kF32)> kU8;
inline constexpr size_t kLanes = hn::MaxLanes(kF32);
inline constexpr size_t kVectorBytes = kLanes * sizeof(float);

using Floats = hn::Vec<decltype(kF32)>;
using Ints = hn::Vec<decltype(kI32)>;

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE void store(Floats value, float* to) { hn::StoreU(value, kF32, to); }

// Into L2. Without the asm, GCC takes a function that only prefetches for one that does nothing,
// and drops its calls.
HWY_INLINE void prefetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  asm volatile("");
}

template <class T>
HWY_INLINE void prefetch(const T* from, size_t count) {
  for (size_t i = 0; i < count; i += kCacheLine / sizeof(T)) prefetch(from + i);
}

// Where the back end has an instruction for it, this also takes the line from another core.
HWY_INLINE void prefetch_to_write(const void* line) {
  __builtin_prefetch(line, 1, 2);
  asm volatile("");
}

template <class T>
HWY_INLINE void prefetch_to_write(const T* from, size_t count) {
  for (size_t i = 0; i < count; i += kCacheLine / sizeof(T)) prefetch_to_write(from + i);
}

// Raw bytes as the lanes of `tag`, and back.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_as(Tag tag, const std::byte* from) {
  constexpr hn::Repartition<uint8_t, Tag> kBytes;
  return hn::BitCast(tag, hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(from)));
}

template <class Vector>
HWY_INLINE void store_bytes(Vector value, std::byte* to) {
  constexpr hn::Repartition<uint8_t, hn::DFromV<Vector>> kBytes;
  hn::StoreU(hn::BitCast(kBytes, value), kBytes, reinterpret_cast<uint8_t*>(to));
}

// One vector's place in a row. The last may be partial: it loads zeros and stores nothing past the
// row's end.
template <bool kWhole>
struct Slot {
  size_t index;
  size_t count;

  HWY_INLINE Floats load(const float* row) const {
    return kWhole ? hn::LoadU(kF32, row + index) : hn::LoadN(kF32, row + index, count);
  }
  HWY_INLINE void store(Floats value, float* row) const {
    kWhole ? hn::StoreU(value, kF32, row + index) : hn::StoreN(value, kF32, row + index, count);
  }
  // With zeros past the row's end.
  HWY_INLINE Floats only(Floats value) const {
    return kWhole ? value : hn::IfThenElseZero(hn::FirstN(kF32, count), value);
  }
};

template <class Visit>
inline void for_each_slot(size_t size, const Visit& visit) {
  size_t index = 0;
  for (; index + kLanes <= size; index += kLanes) visit(Slot<true>{index, kLanes});
  if (index < size) visit(Slot<false>{index, size - index});
}

// Calls visit(index, first, second) with value(slot) for two vectors at a time, up to `padded`.
// Past `size` they hold zeros.
template <class Value, class Visit>
inline void for_each_pair(size_t size, size_t padded, const Value& value, const Visit& visit) {
  size_t index = 0;
  for (; index + 2 * kLanes <= size; index += 2 * kLanes)
    visit(index, value(Slot<true>{index, kLanes}), value(Slot<true>{index + kLanes, kLanes}));
  for (; index < padded; index += 2 * kLanes) {
    Floats last[2] = {splat(0), splat(0)};
    for (size_t i = 0; i < 2 && index + i * kLanes < size; ++i) {
      const Slot<false> at{index + i * kLanes, std::min(kLanes, size - index - i * kLanes)};
      last[i] = at.only(value(at));
    }
    visit(index, last[0], last[1]);
  }
}

// Calls add_term(slot, sum so far) along a row. Four chains, since one would wait on its latency.
template <class AddTerm>
inline float sum_over(size_t size, const AddTerm& add_term) {
  Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  size_t index = 0;
  for (; index + 4 * kLanes <= size; index += 4 * kLanes) {
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i)
      sums[i] = add_term(Slot<true>{index + i * kLanes, kLanes}, sums[i]);
  }
  Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; index + kLanes <= size; index += kLanes) sum = add_term(Slot<true>{index, kLanes}, sum);
  if (index < size) sum = add_term(Slot<false>{index, size - index}, sum);
  return hn::ReduceSum(kF32, sum);
}

// Calls visit(0) to visit(kCount - 1) with constants, so that arrays of vectors stay in registers.
template <size_t kCount, class Visit>
inline void unrolled(const Visit& visit) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (visit(std::integral_constant<size_t, kIndex>()), ...);
  }(std::make_index_sequence<kCount>());
}

// Calls visit with `count`, which is 1 to kMost, as a constant.
template <size_t kMost, class Visit>
inline void with_constant(size_t count, const Visit& visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, visit);
  }
  visit(std::integral_constant<size_t, kMost>());
}

// Calls visit(size), with a constant if that is the usual one, so that a short loop becomes none.
template <size_t kUsual, class Visit>
inline void with_usual(size_t size, const Visit& visit) {
  size == kUsual ? visit(std::integral_constant<size_t, kUsual>()) : visit(size);
}

// Each round interleaves the first half of the vectors with the second.
HWY_INLINE void transpose(Floats (&square)[kLanes]) {
#pragma GCC unroll 4
  for (size_t span = 1; span < kLanes; span *= 2) {
    Floats mixed[kLanes];
#pragma GCC unroll 8
    for (size_t i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = hn::InterleaveWholeLower(kF32, square[i], square[i + kLanes / 2]);
      mixed[2 * i + 1] = hn::InterleaveWholeUpper(kF32, square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

}  // namespace amx::AMX_BACKEND
