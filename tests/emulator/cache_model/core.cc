// Only one thread runs at a time. Each writes down its accesses with the time on a clock of its
// own, and the caches get the two lists merged by time. The threads so interleave line by line,
// though the host switches between them only where they claim a task.
#include "core.h"

#include <sys/mman.h>

#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "../tile_unit.h"
#include "caches.h"

namespace emulator {
namespace {

// The clocks only decide the order of accesses, and a miss does not hold them up. An access takes
// one tick for each line.
constexpr uint64_t kMultiplyTicks = 16;
constexpr size_t kTileRows = 16;

struct Event {
  uint64_t time;
  uintptr_t address;
  Access access;
};

struct Thread {
  uint64_t clock = 0;
  bool busy = false;
  std::deque<Event> events;
  TileUnit unit;
};

struct TileCounts {
  size_t multiplies = 0;
  size_t loads = 0;
  size_t stores = 0;
};

// NOLINTBEGIN(bugprone-throwing-static-initialization): the hooks take no context
Caches caches;
TileCounts tiles;
Thread first;
Thread second;
// NOLINTEND(bugprone-throwing-static-initialization)
bool has_second = false;
const std::function<void()>* shared_work = nullptr;
thread_local Thread* self = nullptr;

std::mutex mutex;
std::condition_variable turn_changed;
const Thread* turn = &first;

Thread& sibling() { return self == &first ? second : first; }

void give_turn() {
  const std::scoped_lock lock(mutex);
  turn = &sibling();
  turn_changed.notify_one();
}

void await_turn() {
  std::unique_lock lock(mutex);
  turn_changed.wait(lock, [] { return turn == self; });
}

void switch_threads() {
  give_turn();
  await_turn();
}

// Gives the caches every access that no later one can precede.
void replay() {
  const auto next_time = [](const Thread& thread) {
    if (!thread.events.empty()) return thread.events.front().time;
    return thread.busy ? thread.clock : UINT64_MAX;
  };
  while (true) {
    std::deque<Event>& events = (next_time(first) <= next_time(second) ? first : second).events;
    if (events.empty()) return;
    caches.access(events.front().address, events.front().access);
    events.pop_front();
  }
}

void record(const void* address, size_t size, Access access) {
  if (self == nullptr || size == 0) return;
  const auto begin = reinterpret_cast<uintptr_t>(address);
  for (uintptr_t line = begin - begin % kLineBytes; line < begin + size; line += kLineBytes) {
    self->events.push_back({self->clock++, line, access});
  }
}

void record_tile(const std::byte* first_row, size_t stride, Access access) {
  for (size_t row = 0; row < kTileRows; ++row) record(first_row + row * stride, kLineBytes, access);
}

void serve_as_second() {
  self = &second;
  for (await_turn(); shared_work != nullptr; switch_threads()) {
    (*shared_work)();
    second.busy = false;
  }
}

}  // namespace

void simulate(size_t threads, const std::function<void()>& program) {
  has_second = threads > 1;
  const std::jthread helper(serve_as_second);
  // Not on the main thread, whose stack begins at a random place in its page.
  const std::jthread caller([&] {
    self = &first;
    first.busy = true;
    program();
    give_turn();
  });
}

void on_every_thread(const std::function<void()>& work) {
  shared_work = &work;
  second.clock = first.clock;
  second.busy = has_second;
  work();
  first.busy = false;
  if (second.busy) switch_threads();
  first.busy = true;
  first.clock = std::max(first.clock, second.clock);
  shared_work = nullptr;
}

void wait_for_turn() {
  if (self == nullptr) return;
  if (sibling().busy && sibling().clock < self->clock) switch_threads();
  replay();
}

void idle() {
  self->clock = std::max(self->clock, sibling().clock + 1);
  wait_for_turn();
  self->clock = std::max(self->clock, sibling().clock);
}

void mark_weights(std::span<const std::byte> bytes) {
  for (size_t i = 0; i < bytes.size(); i += kLineBytes) {
    caches.pages.page_of(reinterpret_cast<uintptr_t>(&bytes[i])).holds_weights = true;
  }
}

void report(std::string_view name) {
  replay();
  const auto [multiplies, loads, stores] = std::exchange(tiles, {});
  const Traffic bytes = std::exchange(caches.traffic, {});
  std::printf(R"({"name": "%.*s", "multiplies": %zu, "loads": %zu, "stores": %zu, )"
              R"("from_l2": %zu, "to_l2": %zu, "from_beyond": %zu, "to_beyond": %zu, )"
              R"("weights": %zu, "unprefetched": %zu})"
              "\n",
              static_cast<int>(name.size()), name.data(), multiplies, loads, stores, bytes.from_l2,
              bytes.to_l2, bytes.from_beyond, bytes.to_beyond, bytes.weights, bytes.unprefetched);
}

void configure_tiles() {
  std::array<uint8_t, 64> config = {1};
  for (size_t tile = 0; tile < 8; ++tile) {
    config[16 + 2 * tile] = kLineBytes;
    config[48 + tile] = kTileRows;
  }
  self->unit.configure(reinterpret_cast<const std::byte*>(config.data()));
}

void zero_tile(size_t tile) { self->unit.zero(tile); }

void load_tile(size_t tile, const void* from, size_t stride, Access access) {
  ++tiles.loads;
  record_tile(static_cast<const std::byte*>(from), stride, access);
  self->unit.load(tile, static_cast<const std::byte*>(from), stride);
}

void store_tile(size_t tile, void* to, size_t stride) {
  ++tiles.stores;
  record_tile(static_cast<const std::byte*>(to), stride, Access::kStore);
  self->unit.store(tile, static_cast<std::byte*>(to), stride);
}

void multiply_tiles(size_t sums, size_t left, size_t right, bool bf16) {
  ++tiles.multiplies;
  self->clock += kMultiplyTicks;
  const unsigned rounding = _mm_getcsr();
  bf16 ? self->unit.multiply_bf16(sums, left, right) : self->unit.multiply_int8(sums, left, right);
  _mm_setcsr(rounding);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler and the linker choose these names.
extern "C" {

#define AMX_HOOKS_OF_SIZE(size)                                         \
  void __tsan_read##size(void* at) { record(at, size, Access::kLoad); } \
  void __tsan_write##size(void* at) { record(at, size, Access::kStore); }
AMX_HOOKS_OF_SIZE(1)
AMX_HOOKS_OF_SIZE(2)
AMX_HOOKS_OF_SIZE(4)
AMX_HOOKS_OF_SIZE(8)
AMX_HOOKS_OF_SIZE(16)
void __tsan_read_range(void* at, size_t size) { record(at, size, Access::kLoad); }
void __tsan_write_range(void* at, size_t size) { record(at, size, Access::kStore); }

void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void* /*at*/, void* /*table*/) {}

// Only the guards of static variables are atomic bytes.
uint8_t __tsan_atomic8_load(const uint8_t* at, int /*order*/) { return *at; }

// The gate, which stays open.
uint32_t __tsan_atomic32_load(const uint32_t* at, int /*order*/) { return *at; }

uint64_t __tsan_atomic64_load(const uint64_t* at, int /*order*/) {
  wait_for_turn();
  return *at;
}

bool __tsan_atomic64_compare_exchange_weak(uint64_t* at, uint64_t* expected, uint64_t desired,
                                           int /*order*/, int /*failure_order*/) {
  wait_for_turn();
  if (std::exchange(*expected, *at) != *at) return false;
  *at = desired;
  return true;
}

void* traced_memset(void* to, int value, size_t size) {
  record(to, size, Access::kStore);
  return std::memset(to, value, size);
}

void* traced_memmove(void* to, const void* from, size_t size) {
  record(from, size, Access::kLoad);
  record(to, size, Access::kStore);
  return std::memmove(to, from, size);
}

void traced_prefetch(const void* address, int /*writes*/, int locality) {
  constexpr int kIntoL1 = 3;
  record(address, 1, locality == kIntoL1 ? Access::kLoad : Access::kPrefetch);
}

// The linker's --wrap sends the program's own calls here. The model grants every huge page.
int __wrap_madvise(void* begin, size_t size, int advice) {
  for (size_t i = 0; advice == MADV_HUGEPAGE && i < size; i += PageTable::kHugePage) {
    caches.pages.map_huge_page(reinterpret_cast<uintptr_t>(begin) + i);
  }
  return 0;
}

// Which buffer would get a freed one's pages depends on the host's random addresses.
void __wrap_free(void* /*memory*/) {}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace emulator
