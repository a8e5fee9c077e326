// Attention's two products on bf16 tiles. See common/attention.h.
//
// Keys and transposed values are laid out as strips, and queries and the softmax's terms as panels,
// so that both products are calls of the GEMM's inner kernel.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/amx/tile_engine.h"
#include "kernels/common/attention.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

class TileAttention {
  using Engine = Bf16TileEngine;
  static constexpr size_t kUnit = 32;  // the rows of a strip, and the inputs of a step

 public:
  static constexpr size_t kQueries = kPanelColumns;
  static constexpr size_t kKeyUnit = kUnit;
  static constexpr size_t kChannelUnit = kUnit;
  static constexpr size_t kTaskTokens = 512;

  TileAttention(Scratch& scratch, std::span<const float*> path, const Heads& heads)
      : key_steps_(ceil_div(path.size(), kUnit)),
        channel_steps_(ceil_div(heads.size, kUnit)),
        keys_(scratch.take<std::byte>(key_steps_ * channel_steps_ * kStepBytes)),
        values_(scratch.take<std::byte>(key_steps_ * channel_steps_ * kStepBytes)),
        q_(scratch.take<std::byte>(channel_steps_ * kStepBytes)),
        weights_(scratch.take<std::byte>(kKeyBlock / kUnit * kStepBytes)) {
    // Padding meets zeros, so it only has to be finite.
    const size_t width = channel_steps_ * kUnit;
    auto* rows = scratch.take<float>(kUnit * width);
    std::fill_n(rows, kUnit * width, 0.0F);
    for (size_t step = 0; step < key_steps_; ++step) {
      stage_keys(gather(path, step, 0, heads.size, rows), step);
      stage_values(gather(path, step, heads.kv_width() / 2, heads.size, rows), step);
    }
  }

  AMX_KERNEL void set_queries(const float* q) {
    for (size_t channel = 0; channel < channel_steps_ * kUnit; channel += 2) {
      for (size_t lane = 0; lane < kQueries; lane += kLanes) {
        const float* even = q + channel * kQueries + lane;
        store_bytes(pair(load(even), load(even + kQueries)), q_ + offset_in_panel(channel, lane));
      }
    }
  }

  AMX_KERNEL void score(Range keys, size_t /*vectors*/, float* scores) const {
    for (size_t key = keys.begin; key < keys.end; key += kUnit) {
      multiply(keys_ + key / kUnit * channel_steps_ * kStepBytes, q_, channel_steps_,
               scores + (key - keys.begin) * kQueries, false);
    }
  }

  HWY_INLINE void set_weights(float* /*scores*/, size_t key, size_t lane, Floats a,
                              Floats b) const {
    store_bytes(pair(a, b), weights_ + offset_in_panel(key, lane));
  }

  AMX_KERNEL void mix(Range keys, size_t /*vectors*/, const float* /*scores*/, float* out) const {
    for (size_t strip = 0; strip < channel_steps_; ++strip) {
      multiply(values_ + (strip * key_steps_ + keys.begin / kUnit) * kStepBytes, weights_,
               keys.size() / kUnit, out + strip * kUnit * kQueries, keys.begin > 0);
    }
  }

 private:
  // Each lane becomes a word of two bf16.
  static HWY_INLINE Floats pair(Floats even, Floats odd) {
    const auto low = hn::ShiftRight<16>(hn::BitCast(kU32, round_to_bf16(even)));
    return hn::BitCast(kF32, hn::OddEven(round_to_bf16(odd), hn::BitCast(kU16, low)));
  }

  static constexpr size_t offset_in_panel(size_t input, size_t lane) {
    return input / kUnit * kStepBytes + input % kUnit / 2 * kTileRowBytes + offset_in_step(lane);
  }

  static void multiply(const std::byte* strip, const std::byte* panel, size_t steps, float* sums,
                       bool accumulate) {
    Engine::multiply({.strip = strip,
                      .rows = kUnit,
                      .stored = panel,
                      .steps = steps,
                      .sums = sums,
                      .stride = kQueries,
                      .accumulate = accumulate},
                     [] {});
  }

  struct Rows {
    const float* row[kUnit];
  };

  // One step's rows, each of whole steps of channels. Past the path's end the last one repeats.
  Rows gather(std::span<const float*> path, size_t step, size_t offset, size_t size,
              float* padded) const {
    Rows rows{};
    for (size_t i = 0; i < kUnit; ++i) {
      rows.row[i] = path[std::min(step * kUnit + i, path.size() - 1)] + offset;
      if (size % kUnit != 0) {
        float* copy = padded + i * channel_steps_ * kUnit;
        std::copy_n(rows.row[i], size, copy);
        rows.row[i] = copy;
      }
    }
    return rows;
  }

  void stage_keys(const Rows& keys, size_t step) const {
    std::byte* strip = keys_ + step * channel_steps_ * kStepBytes;
    for (size_t i = 0; i < kUnit; ++i) {
      Engine::Encoding::encode(keys.row[i], channel_steps_ * kUnit, strip + i * kTileRowBytes,
                               kStepBytes);
    }
  }

  AMX_KERNEL void stage_values(const Rows& values, size_t step) const {
    for (size_t channel = 0; channel < channel_steps_ * kUnit; channel += kLanes) {
      std::byte* top = values_ + (channel / kUnit * key_steps_ + step) * kStepBytes +
                       channel % kUnit * kTileRowBytes;
      for (size_t word = 0; word < kUnit / 2; word += kLanes) {
        const float* const* row = values.row + 2 * word;
        Floats square[kLanes];
        unrolled<kLanes>([&](auto i) {
          square[i] = pair(load(row[2 * i] + channel), load(row[2 * i + 1] + channel));
        });
        transpose(square);
        unrolled<kLanes>([&](auto i) {
          store_bytes(square[i], top + i * kTileRowBytes + word * sizeof(float));
        });
      }
    }
  }

  TileSession session_;
  size_t key_steps_;
  size_t channel_steps_;
  std::byte* keys_;    // [32 keys][channel step]
  std::byte* values_;  // [32 channels][key step]
  std::byte* q_;
  std::byte* weights_;
};

}  // namespace amx::AMX_BACKEND
