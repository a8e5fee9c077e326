// The micro-kernel of 2x2 tiles: 32 rows by 32 columns, with one tile load for each multiply.
#pragma once

#include "kernels/amx/tiles.h"
#include "kernels/common/simd.h"

namespace amx::AMX_BACKEND {

// The operand that is used once, and so is loaded without pushing the other out of L1.
enum class Streams : uint8_t { kStrip, kPanel };

// A block's sums while they are in the tiles: the upper 16 rows and, if `kHasLower`, the others.
// Rows past those in use hold whatever was in the strip. No other row depends on them.
template <class Sum, bool kHasLower = true>
struct TileSums {
  static constexpr size_t kRows = (kHasLower ? 2 : 1) * kTileRows;
  static constexpr size_t kTiles = kHasLower ? 4 : 2;

  template <int kNumber>
  struct Quarter : Tile<kNumber> {
    static void start(const Sum* block, size_t stride, bool accumulate) {
      accumulate ? Tile<kNumber>::load(block + offset(stride), stride * sizeof(Sum))
                 : Tile<kNumber>::zero();
    }
    static void put(Sum* block, size_t stride) {
      Tile<kNumber>::store(block + offset(stride), stride * sizeof(Sum));
    }
    static size_t offset(size_t stride) {
      return kNumber % 2 * kTileRows * stride + kNumber / 2 * kTileColumns;
    }
  };

  static void start(const Sum* block, size_t stride, bool accumulate) {
    each_quarter([=](auto quarter) { quarter.start(block, stride, accumulate); });
  }

  // Calls before(quarter) ahead of each multiply. Tiles are not renamed: a load waits for its
  // tile's last use, so each comes as late as it can.
  template <Streams kStreams>
  static void add_step(const std::byte* strip, const std::byte* panel, const auto& before) {
    constexpr bool kStrip = kStreams == Streams::kStrip;
    constexpr Tile<4> kUpper;
    constexpr Tile<5> kLower;
    constexpr Tile<6> kLeft;
    constexpr Tile<7> kRight;
    const auto add = [&](auto quarter, auto rows, auto columns) {
      before(quarter);
      quarter.template add_product<Sum>(rows, columns);
    };
    kUpper.load<kStrip>(strip);
    kLeft.load<!kStrip>(panel);
    add(Quarter<0>(), kUpper, kLeft);
    if constexpr (kHasLower) {
      kLower.load<kStrip>(strip + kTileBytes);
      add(Quarter<1>(), kLower, kLeft);
    }
    kRight.load<!kStrip>(panel + kTileBytes);
    add(Quarter<2>(), kUpper, kRight);
    if constexpr (kHasLower) add(Quarter<3>(), kLower, kRight);
  }

  static void put(Sum* block, size_t stride) {
    each_quarter([=](auto quarter) { quarter.put(block, stride); });
  }

 private:
  static void each_quarter(const auto& visit) {
    unrolled<kTiles>([&](auto i) { visit(Quarter<i * 4 / kTiles>()); });
  }
};

// Calls visit(sums) with the tiles that so many rows need.
template <class Sum>
inline void with_tile_sums(size_t rows, const auto& visit) {
  rows > kTileRows ? visit(TileSums<Sum, true>()) : visit(TileSums<Sum, false>());
}

}  // namespace amx::AMX_BACKEND
