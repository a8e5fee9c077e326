// Attention's two GEMMs on bf16 tiles. See common/attention_engine.h.
//
// Keys and transposed values are laid out as strips, and queries and the softmax's terms as panels,
// so that both are calls of the GEMM's micro-kernel.
#pragma once

#include <algorithm>

#include "kernels/amx/tile_engine.h"
#include "kernels/common/attention_engine.h"

namespace amx::AMX_BACKEND {

class TileAttention {
  using Engine = Bf16TileEngine;
  static constexpr size_t kUnit = 32;  // the rows of a strip, and the inputs of a step

 public:
  static constexpr size_t kQueries = kPanelColumns;
  static constexpr size_t kKeyUnit = kUnit;
  static constexpr size_t kChannelUnit = kUnit;
  static constexpr size_t kTaskLanes = 1024;

  TileAttention(Scratch& scratch, size_t size, size_t most_keys)
      : size_(size),
        key_steps_(most_keys / kUnit),
        channel_steps_(ceil_div(size, kUnit)),
        keys_(scratch.take<std::byte>(key_steps_ * channel_steps_ * kStepBytes)),
        values_(scratch.take<std::byte>(key_steps_ * channel_steps_ * kStepBytes)),
        q_(scratch.take<std::byte>(channel_steps_ * kStepBytes)),
        weights_(scratch.take<std::byte>(kKeyBlock / kUnit * kStepBytes)),
        padded_(scratch.take<float>(kUnit * channel_steps_ * kUnit)) {
    // Padding meets zeros, so it only has to be finite.
    std::fill_n(padded_, kUnit * channel_steps_ * kUnit, 0.0F);
  }

  void stage(const HeadKeys& head, size_t count) const {
    for (size_t step = 0; step < count / kUnit; ++step) {
      stage_keys(gather(head.keys, step), step);
      stage_values(gather(head.values, step), step);
    }
  }

  AMX_KERNEL bool set_queries(const float* q, std::span<const Lane> lanes) {
    for (size_t channel = 0; channel < channel_steps_ * kUnit; channel += 2) {
      for (size_t lane = 0; lane < lanes.size(); lane += kLanes) {
        const float* even = q + channel * kQueries + lane;
        store_bytes(pair(load(even), load(even + kQueries)), q_ + offset_in_panel(channel, lane));
      }
    }
    return true;
  }

  AMX_KERNEL void multiply_keys(Range keys, size_t /*vectors*/, float* scores,
                                LanePrefetcher& prefetcher) const {
    for (size_t key = keys.begin; key < keys.end; key += kUnit) {
      multiply(keys_ + key / kUnit * channel_steps_ * kStepBytes, q_, channel_steps_,
               scores + (key - keys.begin) * kQueries, false, prefetcher);
    }
  }

  Floats exponentiate(Range keys, size_t lane, Floats peak, const float* scores) const {
    Floats total = splat(0);
    for (size_t key = 0; key < keys.size(); key += 2) {
      const Floats a = exp2_decay(load(scores + key * kQueries + lane) - peak);
      const Floats b = exp2_decay(load(scores + (key + 1) * kQueries + lane) - peak);
      total += a + b;
      store_bytes(pair(a, b), weights_ + offset_in_panel(key, lane));
    }
    return total;
  }

  AMX_KERNEL void multiply_values(Range keys, size_t vectors, const float* /*scores*/, float* out,
                                  const float* decay, LanePrefetcher& prefetcher) const {
    for (size_t lane = 0; lane < vectors * kLanes && decay != nullptr; lane += kLanes) {
      const Floats factor = load(decay + lane);
      if (hn::AllTrue(kF32, factor == splat(1))) continue;
      float* const end = out + channel_steps_ * kUnit * kQueries;
      for (float* sum = out + lane; sum < end; sum += kQueries) store(load(sum) * factor, sum);
    }
    for (size_t strip = 0; strip < channel_steps_; ++strip) {
      multiply(values_ + (strip * key_steps_ + keys.begin / kUnit) * kStepBytes, weights_,
               keys.size() / kUnit, out + strip * kUnit * kQueries, decay != nullptr, prefetcher);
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
                       bool accumulate, LanePrefetcher& prefetcher) {
    Engine::micro_kernel({.strip = strip,
                          .rows = kUnit,
                          .stored = panel,
                          .steps = steps,
                          .sums = sums,
                          .stride = kQueries,
                          .accumulate = accumulate},
                         [&] { prefetcher(); });
  }

  struct Rows {
    const float* row[kUnit];
  };

  // One step's rows, each of whole steps of channels.
  Rows gather(const HeadRows& head, size_t step) const {
    Rows rows{};
    for (size_t i = 0; i < kUnit; ++i) {
      rows.row[i] = head[step * kUnit + i];
      if (size_ % kUnit != 0) {
        float* copy = padded_ + i * channel_steps_ * kUnit;
        std::copy_n(rows.row[i], size_, copy);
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

  TileConfiguration configuration_;
  size_t size_;
  size_t key_steps_;
  size_t channel_steps_;
  std::byte* keys_;    // [32 keys][channel step]
  std::byte* values_;  // [32 channels][key step]
  std::byte* q_;
  std::byte* weights_;
  float* padded_;  // one step's rows
};

}  // namespace amx::AMX_BACKEND
