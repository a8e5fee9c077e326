// The tile instructions. GCC 12's intrinsics misstate which memory they read, so that the stores
// which fill a tile or its configuration get dropped.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/packed_weights.h"

namespace amx {

template <int kTile>
struct Tile {
  static void zero() { asm volatile("tilezero %%tmm%c0" : : "i"(kTile)); }

  static void load(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }

  // From rows that lie end to end. It names just those, so that the code around it can keep its
  // values in registers. A tile that `kStreams` does not push others out of L1.
  template <bool kStreams>
  static void load(const std::byte* from) {
    const auto& bytes = *reinterpret_cast<const std::byte(*)[kTileBytes]>(from);
    if constexpr (kStreams) {
      asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
                   :
                   : "r"(from), "r"(kTileRowBytes), "i"(kTile), "m"(bytes));
    } else {
      asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                   :
                   : "r"(from), "r"(kTileRowBytes), "i"(kTile), "m"(bytes));
    }
  }

  static void store(void* to, size_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }

  // Sums in fp32 come from bf16 operands, and sums in int32 from int8.
  template <class Sum, int kA, int kB>
  static void add_product(Tile<kA> /*rows*/, Tile<kB> /*columns*/) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kTile), "i"(kA), "i"(kB));
    } else {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kTile), "i"(kA), "i"(kB));
    }
  }
};

// After 400 ns without a multiply the unit sleeps, and takes 300 ns to wake. This spoils a tile.
inline void keep_tiles_awake() { Tile<0>::add_product<float>(Tile<4>(), Tile<6>()); }

// Gives this thread eight full tiles. Any library may have set them otherwise, so every task
// configures them, and then puts back what it found: llama.cpp configures a thread only once. Where
// it found none, that releases the tiles, which spares the kernel 8 KB at each context switch.
class TileConfiguration {
 public:
  TileConfiguration() {
    asm volatile("sttilecfg %0" : "=m"(callers_));
    load(kConfig);
  }
  ~TileConfiguration() { load(callers_); }
  TileConfiguration(const TileConfiguration&) = delete;
  TileConfiguration& operator=(const TileConfiguration&) = delete;

 private:
  struct alignas(64) Config {
    uint8_t palette;
    uint8_t start_row;
    uint8_t reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  static constexpr Config kConfig{.palette = 1,
                                  .start_row = 0,
                                  .reserved = {},
                                  .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                  .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

  static void load(const Config& config) {
    asm volatile("ldtilecfg %0" : : "m"(config) : "memory");
  }

  Config callers_;
};

}  // namespace amx
