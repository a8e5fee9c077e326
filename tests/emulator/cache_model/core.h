// Runs a program on the model of one core, with one thread or two, and counts its cache traffic.
// The model sees the tile instructions below, and all code that is compiled with traced.h.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "caches.h"

namespace emulator {

// Once in a process. `program` runs on the core's first thread.
void simulate(size_t threads, const std::function<void()>& program);

// The rest is for `program` to call.

// Runs `work` on each of the core's threads, side by side.
void on_every_thread(const std::function<void()>& work);

// Returns when no other thread lags behind this one. Traced atomic operations call it, so threads
// claim their tasks in the order of the model's time, whatever the host's scheduler does.
void wait_for_turn();

// For a thread that waits for the other: lets that one take its next step.
void idle();

// This thread's eight tiles, each of 16 rows of 64 bytes.
void configure_tiles();
void zero_tile(size_t tile);
void load_tile(size_t tile, const void* from, size_t stride, Access access);
void store_tile(size_t tile, void* to, size_t stride);
void multiply_tiles(size_t sums, size_t left, size_t right, bool bf16);

// The pages of these bytes are counted apart.
void mark_weights(std::span<const std::byte> bytes);

// Prints, as one line of JSON, the counts since the last call.
void report(std::string_view name);

}  // namespace emulator
