#include "kernels/scratch.h"

#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "kernels/matrix.h"

namespace amx {
namespace {

// A huge page spares the TLB, and lies evenly over the sets of L2, which small pages do not.
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kLargeBuffer = 96 << 10;

struct Buffer {
  std::unique_ptr<void, decltype(&std::free)> memory{nullptr, &std::free};
  size_t capacity = 0;
};

thread_local std::vector<Buffer> buffers;
thread_local size_t buffers_in_use = 0;

}  // namespace

Scratch::Scratch() : first_buffer_(buffers_in_use) {}

Scratch::~Scratch() { buffers_in_use = first_buffer_; }

void* Scratch::take_bytes(size_t bytes) {
  if (buffers_in_use == buffers.size()) buffers.emplace_back();
  Buffer& buffer = buffers[buffers_in_use];
  if (buffer.capacity < bytes) {
    buffer = {};
    const size_t alignment = bytes >= kLargeBuffer ? kHugePage : kCacheLine;
    const size_t capacity = round_up(bytes, alignment);
    buffer.memory.reset(std::aligned_alloc(alignment, capacity));
    if (!buffer.memory) throw std::bad_alloc();
    if (alignment == kHugePage) madvise(buffer.memory.get(), capacity, MADV_HUGEPAGE);
    buffer.capacity = capacity;
  }
#ifdef __SANITIZE_ADDRESS__
  // Without this, the slack of a reused buffer would hide overruns from AddressSanitizer.
  ASAN_POISON_MEMORY_REGION(buffer.memory.get(), buffer.capacity);
  ASAN_UNPOISON_MEMORY_REGION(buffer.memory.get(), bytes);
#endif
  ++buffers_in_use;
  return buffer.memory.get();
}

}  // namespace amx
