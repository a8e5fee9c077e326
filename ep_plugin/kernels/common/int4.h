// int4 weights expand exactly to int8 ones, so the int8 engines multiply them. The layout and the
// meaning of a group's byte are in packed_weights.h.
#pragma once

#include <array>

#include "kernels/common/simd.h"
#include "kernels/packed_weights.h"

namespace amx::AMX_BACKEND {

// One vector of columns in each of a step's two tiles. `kBias` is added to every weight.
template <uint8_t kBias = 0>
class Int4Columns {
 public:
  // For one group of the step's inputs.
  HWY_INLINE Int4Columns(const std::byte* step, size_t column, size_t group)
      : codes_(step + kTileRowBytes + column * sizeof(uint32_t)) {
    const auto both_groups = load_as(kU16, step + column * sizeof(uint32_t));
    const auto bytes = group == 0 ? hn::DupEven(both_groups) : hn::DupOdd(both_groups);
    read_group(0, bytes);
    read_group(1, hn::ShiftRight<8>(bytes));
  }

  // Row `word` of both tiles.
  HWY_INLINE std::array<Ints, 2> operator[](size_t word) const {
    const auto codes = load_as(kU16, codes_ + word * kTileRowBytes);
    return {expand(0, codes), expand(1, hn::ShiftRight<4>(codes))};
  }

 private:
  using Halves = hn::Vec<decltype(kU16)>;

  HWY_INLINE void read_group(size_t tile, Halves bytes) {
    scales_[tile] = bytes & hn::Set(kU16, 0x0f);
    static_assert(Int4Group{.scale = 1, .shift = 1}.weight(0) == 4 - 8 + Int4Group{}.weight(0));
    const Halves lowest = (hn::ShiftRight<2>(bytes) & hn::Set(kU16, 0x3c)) -
                          hn::ShiftLeft<3>(scales_[tile]) +
                          hn::Set(kU16, static_cast<uint8_t>(Int4Group{}.weight(0) + kBias));
    lowest_[tile] = (lowest & hn::Set(kU16, 0xff)) | hn::ShiftLeft<8>(lowest);
  }

  // A code times a scale fits its byte, so one 16-bit multiply serves two weights.
  HWY_INLINE Ints expand(size_t tile, Halves codes) const {
    const Halves scaled = (codes & hn::Set(kU16, 0x0f0f)) * scales_[tile];
    return hn::BitCast(kI32, hn::BitCast(kU8, scaled) + hn::BitCast(kU8, lowest_[tile]));
  }

  const std::byte* codes_;
  Halves scales_[2];
  Halves lowest_[2];  // the weight of code 0, in both bytes
};

// Writes steps of an int4 panel as they would be stored in int8.
inline AMX_KERNEL void expand_int4(const std::byte* stored, size_t steps, std::byte* tiles) {
  for (size_t step = 0; step < steps; ++step, stored += kInt4StepBytes, tiles += kStepBytes) {
    for (size_t column = 0; column < kTileColumns; column += kLanes) {
      unrolled<kTileRows / kInt4GroupWords>([&](auto group) {
        const Int4Columns columns(stored, column, group);
        for (size_t word = group * kInt4GroupWords; word < (group + 1) * kInt4GroupWords; ++word) {
          const auto [left, right] = columns[word];
          std::byte* to = tiles + word * kTileRowBytes + offset_in_step(column);
          store_bytes(left, to);
          store_bytes(right, to + kTileBytes);
        }
      });
    }
  }
}

}  // namespace amx::AMX_BACKEND
