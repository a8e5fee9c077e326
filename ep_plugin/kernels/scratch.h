// Working memory that a thread keeps between calls, so that a run touches no fresh pages.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

namespace amx {

// Aligned to a cache line, in huge pages if it is large, and not initialised.
using Memory = std::unique_ptr<std::byte, decltype(&std::free)>;
Memory allocate(size_t bytes);

// Takes memory from the top of the calling thread's stack, and gives it back on destruction. What
// one step of a layer has used is so used again by the next, while it is in the cache.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Aligned to a cache line, and not initialised.
  template <class T>
  T* take(size_t count) {
    return reinterpret_cast<T*>(take_bytes(count * sizeof(T)));
  }

  // At its end, it frees the calling thread's memory if a long text has made that large.
  struct Trimmer {
    ~Trimmer();
  };

 private:
  struct Stack;
  static Stack& stack_of_thread();

  std::byte* take_bytes(size_t bytes);

  Stack& stack_;
  size_t top_;
  size_t overflows_;
};

}  // namespace amx
