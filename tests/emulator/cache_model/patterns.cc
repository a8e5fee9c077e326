// Patterns of access whose counts are known, for test_cache_model.py. It is compiled as the kernels
// are, so it also shows that the compiler reports what we expect it to.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#include "core.h"

namespace emulator {
namespace {

using Line [[gnu::vector_size(kLineBytes)]] = float;
constexpr size_t kK = 1 << 10;
constexpr size_t kM = 1 << 20;

// Memory that no cache holds.
std::byte* fresh(size_t bytes = 2 * kM, int advice = MADV_HUGEPAGE) {
  auto* memory = static_cast<std::byte*>(std::aligned_alloc(2 * kM, bytes));
  madvise(memory, bytes, advice);
  return memory;
}

[[gnu::noinline]] void read(const std::byte* from, size_t bytes, size_t passes = 1,
                            size_t stride = kLineBytes) {
  for (size_t pass = 0; pass < passes; ++pass) {
    for (size_t i = 0; i < bytes; i += stride) {
      [[maybe_unused]] const Line line = *reinterpret_cast<const volatile Line*>(from + i);
    }
  }
}

void move_tiles(std::byte* at, size_t bytes, Access access) {
  for (size_t i = 0; i < bytes; i += kK) {
    access == Access::kStore ? store_tile(0, at + i, kLineBytes)
                             : load_tile(0, at + i, kLineBytes, access);
  }
}

// Starts from caches that are full of clean lines.
void count(const char* name, const auto& pattern) {
  read(fresh(4 * kM), 4 * kM);
  report("");
  pattern();
  report(name);
}

void one_thread() {
  count("fits L1", [] { read(fresh(), 48 * kK, 3); });
  count("outgrows L1", [] { read(fresh(), 52 * kK, 3); });
  count("fits L2", [] { read(fresh(), 2 * kM, 3); });
  count("outgrows L2", [] { read(fresh(4 * kM), 2 * kM + 128 * kK, 3); });
  count("small pages", [] { read(fresh(2 * kM, MADV_NORMAL), 2 * kM, 2); });
  count("12 in a set of L1", [] { read(fresh(), 12 * 4 * kK, 3, 4 * kK); });
  count("13 in a set of L1", [] { read(fresh(), 13 * 4 * kK, 3, 4 * kK); });
  count("16 in a set of L2", [] { read(fresh(), 16 * 128 * kK, 3, 128 * kK); });
  count("17 in a set of L2", [] { read(fresh(4 * kM), 17 * 128 * kK, 3, 128 * kK); });
  count("memset", [] { std::memset(fresh(), 0, kM); });
  count("memcpy", [] { std::memcpy(fresh(), fresh(), kM / 2); });
  count("written back", [] {
    auto* lines = reinterpret_cast<volatile Line*>(fresh());
    for (size_t i = 0; i < kM / kLineBytes; ++i) lines[i] = Line{};
    read(fresh(4 * kM), 4 * kM);
  });
  count("prefetched weights", [] {
    const std::byte* weights = fresh();
    mark_weights({weights, kM / 4});
    for (size_t i = 0; i < kM; i += kLineBytes) __builtin_prefetch(weights + i, 0, 2);
    read(weights, kM);
  });

  configure_tiles();
  for (const Access access : {Access::kLoad, Access::kStream}) {
    count(access == Access::kLoad ? "tiles pass through L1" : "tiles stream past L1", [=] {
      std::byte* strip = fresh();
      move_tiles(strip, 32 * kK, Access::kLoad);
      move_tiles(fresh(), 64 * kK, access);
      move_tiles(strip, 32 * kK, Access::kLoad);
    });
  }
  count("tiles stored", [] { move_tiles(fresh(), 64 * kK, Access::kStore); });
  count("a tile across lines", [] { load_tile(0, fresh() + 32, 2 * kLineBytes, Access::kLoad); });
}

void two_threads() {
  count("each fits L1", [] { on_every_thread([] { read(fresh(), 32 * kK, 4); }); });
  count("each fits L2", [] { on_every_thread([] { read(fresh(), 3 * kM / 2, 4); }); });
  count("in step", [] {
    const std::byte* shared = fresh(4 * kM);
    on_every_thread([=] { read(shared, 4 * kM); });
  });
  // Whoever takes task 0 is busy for as long as nine others take, and multiplies in each of its
  // own.
  count("tasks", [] {
    static std::atomic<uint64_t> next;
    on_every_thread([] {
      configure_tiles();
      bool took_first = false;
      for (uint64_t task = next; task < 30; task = next) {
        if (!next.compare_exchange_weak(task, task + 1)) continue;
        took_first |= task == 0;
        read(fresh(), kK, task == 0 ? 9000 : 1000);
        if (took_first) multiply_tiles(0, 1, 2, true);
      }
    });
  });
}

}  // namespace
}  // namespace emulator

int main() {
  emulator::simulate(2, [] {
    emulator::one_thread();
    emulator::two_threads();
  });
}
