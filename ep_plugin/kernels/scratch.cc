#include "kernels/scratch.h"

#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

#include <algorithm>
#include <new>
#include <vector>

#include "kernels/matrix.h"

namespace amx {
namespace {

// A huge page spares the TLB, and lies evenly over the sets of L2, which small pages do not.
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kLarge = 256 << 10;
constexpr size_t kMostKept = 64 << 20;

size_t alignment_for(size_t bytes) { return bytes >= kLarge ? kHugePage : kCacheLine; }

}  // namespace

// What does not fit is allocated apart, and the stack grows when it is next empty.
struct Scratch::Stack {
  Memory memory{nullptr, &std::free};
  size_t capacity = 0;
  size_t top = 0;
  size_t highest = 0;
  std::vector<Memory> overflows = {};

  [[gnu::noinline]] void grow() {
    const size_t bytes = round_up(highest, alignment_for(highest));
    *this = {};
    *this = {.memory = allocate(bytes), .capacity = bytes};
    ASAN_POISON_MEMORY_REGION(memory.get(), bytes);
  }

  [[gnu::noinline]] std::byte* overflow(size_t bytes) {
    return overflows.emplace_back(allocate(bytes)).get();
  }
};

Scratch::Stack& Scratch::stack_of_thread() {
  thread_local Stack stack;
  return stack;
}

Memory allocate(size_t bytes) {
  const size_t alignment = alignment_for(bytes);
  bytes = round_up(std::max<size_t>(bytes, 1), alignment);
  Memory memory(static_cast<std::byte*>(std::aligned_alloc(alignment, bytes)), &std::free);
  if (!memory) throw std::bad_alloc();
  if (alignment == kHugePage) madvise(memory.get(), bytes, MADV_HUGEPAGE);
  return memory;
}

Scratch::Scratch()
    : stack_(stack_of_thread()), top_(stack_.top), overflows_(stack_.overflows.size()) {
  if (top_ == 0 && stack_.highest > stack_.capacity) stack_.grow();
}

Scratch::~Scratch() {
  if (top_ < stack_.capacity) {
    ASAN_POISON_MEMORY_REGION(stack_.memory.get() + top_,
                              std::min(stack_.top, stack_.capacity) - top_);
  }
  stack_.top = top_;
  while (stack_.overflows.size() > overflows_) stack_.overflows.pop_back();
}

Scratch::Trimmer::~Trimmer() {
  Stack& stack = stack_of_thread();
  if (stack.top == 0 && std::max(stack.highest, stack.capacity) > kMostKept) stack = {};
}

std::byte* Scratch::take_bytes(size_t bytes) {
  // The line between two buffers keeps them out of each other's cache sets, and shows an overrun.
  const size_t top = stack_.top + round_up(bytes, kCacheLine) + kCacheLine;
  std::byte* taken =
      top <= stack_.capacity ? stack_.memory.get() + stack_.top : stack_.overflow(bytes);
  ASAN_UNPOISON_MEMORY_REGION(taken, bytes);
  stack_.top = top;
  stack_.highest = std::max(stack_.highest, top);
  return taken;
}

}  // namespace amx
