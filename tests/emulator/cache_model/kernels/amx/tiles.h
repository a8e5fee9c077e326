// Takes the place of the kernels' own tiles.h. It calls the emulator's tile unit directly, since a
// signal for each instruction would make a layer take five times as long.
#pragma once

#include <type_traits>

#include "core.h"
#include "kernels/packed_weights.h"

namespace amx {

template <int kTile>
struct Tile {
  static void zero() { emulator::zero_tile(kTile); }

  static void load(const void* from, size_t stride = kTileRowBytes) {
    emulator::load_tile(kTile, from, stride, emulator::Access::kLoad);
  }

  static void stream(const void* from) {
    emulator::load_tile(kTile, from, kTileRowBytes, emulator::Access::kStream);
  }

  static void store(void* to, size_t stride) { emulator::store_tile(kTile, to, stride); }

  template <class Sum, int kA, int kB>
  static void add_product(Tile<kA> /*rows*/, Tile<kB> /*columns*/) {
    emulator::multiply_tiles(kTile, kA, kB, std::is_same_v<Sum, float>);
  }
};

struct TileConfiguration {
  TileConfiguration() { emulator::configure_tiles(); }
};

}  // namespace amx
