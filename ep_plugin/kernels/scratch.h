// Working memory that a thread keeps between calls, so that a run touches no fresh pages.
#pragma once

#include <cstddef>

namespace amx {

// Takes memory from the calling thread's stack of buffers, and gives it back on destruction.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Aligned to a cache line, and not initialised.
  template <class T>
  T* take(size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  static void* take_bytes(size_t bytes);

  size_t first_buffer_;
};

}  // namespace amx
