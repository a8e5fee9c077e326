// One thread's tile registers, and the instructions that the kernels use on them, after the
// pseudocode in Intel's manual. Whatever would fault on the hardware ends the process.
#pragma once

#include <xmmintrin.h>

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace emulator {

[[noreturn]] inline void fault(const char* cause) {
  std::fprintf(stderr, "AMX emulator: %s\n", cause);
  std::abort();
}

inline void fault_unless(bool allowed, const char* cause) {
  if (!allowed) fault(cause);
}

class TileUnit {
 public:
  void configure(const std::byte* from) {
    *this = {};
    Config config;
    std::memcpy(&config, from, sizeof config);
    fault_unless(config.palette <= 1, "#GP: no such palette");
    if (config.palette == 0) return;
    for (const uint8_t byte : config.reserved)
      fault_unless(byte == 0, "#GP: a reserved byte is set");
    for (size_t i = 0; i < std::size(config.rows); ++i) {
      fault_unless(config.rows[i] <= (i < kTiles ? kRows : 0) &&
                       config.row_bytes[i] <= (i < kTiles ? sizeof(Row) : 0),
                   "#GP: a tile is too large");
      fault_unless((config.rows[i] == 0) == (config.row_bytes[i] == 0),
                   "#GP: a tile has rows and no columns, or columns and no rows");
    }
    // The hardware allows it, to resume after an interrupt. It would skip the next load's first
    // rows.
    fault_unless(config.start_row == 0, "start_row is set");
    for (size_t i = 0; i < kTiles; ++i) {
      tiles_[i].rows = config.rows[i];
      tiles_[i].row_bytes = config.row_bytes[i];
    }
    config_ = config;
  }

  // All zeros, unless the tiles are configured.
  void store_configuration(std::byte* to) const { std::memcpy(to, &config_, sizeof config_); }

  void release() { *this = {}; }

  void zero(size_t index) { std::memset(configured(index).data, 0, sizeof(Tile::data)); }

  // No instruction writes outside a tile's shape, so that part stays zero.
  void load(size_t index, const std::byte* from, ptrdiff_t stride) {
    Tile& tile = of_words(index);
    for (size_t row = 0; row < tile.rows; ++row, from += stride) {
      std::memcpy(tile.data[row], from, tile.row_bytes);
    }
  }

  void store(size_t index, std::byte* to, ptrdiff_t stride) {
    const Tile& tile = of_words(index);
    for (size_t row = 0; row < tile.rows; ++row, to += stride) {
      std::memcpy(to, tile.data[row], tile.row_bytes);
    }
  }

  // Even and odd products are summed apart, rounding to nearest, with denormals taken as zero.
  // Returning from the signal restores the program's own rounding mode.
  [[gnu::target("avx2,fma")]] void multiply_bf16(size_t sums, size_t left, size_t right) {
    const auto [c, a, b] = operands(sums, left, right);
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | kDenormalsAreZero);
    const auto low = [](uint32_t word) { return std::bit_cast<float>(word << 16); };
    const auto high = [](uint32_t word) { return std::bit_cast<float>(word & 0xffff0000); };
    for (size_t m = 0; m < c.rows; ++m) {
      float even[kWords] = {};
      float odd[kWords] = {};
      for (size_t k = 0; k < b.rows; ++k) {
        for (size_t n = 0; n < kWords; ++n) {
          even[n] = std::fma(low(a.data[m][k]), low(b.data[k][n]), even[n]);
          odd[n] = std::fma(high(a.data[m][k]), high(b.data[k][n]), odd[n]);
        }
      }
      for (size_t n = 0; n < c.row_bytes / 4; ++n) {
        uint32_t& sum = c.data[m][n];
        sum = std::bit_cast<uint32_t>(std::bit_cast<float>(sum) + (even[n] + odd[n]));
      }
    }
  }

  // Both operands are signed, and the sums wrap.
  [[gnu::target("avx2")]] void multiply_int8(size_t sums, size_t left, size_t right) {
    const auto [c, a, b] = operands(sums, left, right);
    const auto byte = [](uint32_t word, int i) {
      return static_cast<int32_t>(word << 8 * i) >> 24;
    };
    for (size_t m = 0; m < c.rows; ++m) {
      Row products = {};
      for (size_t k = 0; k < b.rows; ++k) {
        for (int i = 0; i < 4; ++i) {
          for (size_t n = 0; n < kWords; ++n) {
            products[n] += byte(a.data[m][k], i) * byte(b.data[k][n], i);
          }
        }
      }
      for (size_t n = 0; n < kWords; ++n) c.data[m][n] += products[n];
    }
  }

 private:
  static constexpr size_t kTiles = 8;
  static constexpr size_t kRows = 16;
  static constexpr size_t kWords = 16;
  static constexpr unsigned kDenormalsAreZero = 0x40;

  using Row = uint32_t[kWords];

  struct Config {
    uint8_t palette;
    uint8_t start_row;
    uint8_t reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  struct Tile {
    Row data[kRows];
    size_t rows;
    size_t row_bytes;
  };

  struct Operands {
    Tile& sums;
    const Tile& left;
    const Tile& right;
  };

  Tile& configured(size_t index) {
    if (index >= kTiles || tiles_[index].rows == 0) fault("#UD: the tile is not configured");
    return tiles_[index];
  }

  Tile& of_words(size_t index) {
    Tile& tile = configured(index);
    fault_unless(tile.row_bytes % 4 == 0, "#UD: a tile's rows are not whole words");
    return tile;
  }

  Operands operands(size_t sums, size_t left, size_t right) {
    fault_unless(sums != left && sums != right && left != right, "#UD: a tile is used twice");
    const Operands tiles{of_words(sums), of_words(left), of_words(right)};
    fault_unless(tiles.sums.rows == tiles.left.rows &&
                     tiles.left.row_bytes == 4 * tiles.right.rows &&
                     tiles.sums.row_bytes == tiles.right.row_bytes,
                 "#UD: the tiles' shapes do not fit a product");
    return tiles;
  }

  Config config_ = {};
  Tile tiles_[kTiles] = {};
};

}  // namespace emulator
