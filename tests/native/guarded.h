// A matrix between two pages that no access is allowed to, which also stops the inline assembly and
// the masked loads that a sanitizer cannot see.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>

#include "kernels/error.h"
#include "kernels/matrix.h"

namespace amx::check {

template <class T>
class Guarded : public Matrix<T> {
 public:
  // It can touch only one of the two pages, so matrices take turns. Floats begin as NaN.
  Guarded(size_t rows, size_t columns) : Matrix<T>{nullptr, rows, columns} {
    static const auto page = static_cast<size_t>(getpagesize());
    static unsigned turn = 0;
    const size_t bytes = rows * columns * sizeof(T);
    const size_t inside = round_up(bytes + 1, page);  // Never empty, which qemu would refuse.
    mapped_ = inside + 2 * page;
    mapping_ = mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapping_ != MAP_FAILED, "mmap failed");
    std::byte* first = static_cast<std::byte*>(mapping_) + page;
    require(mprotect(first, inside, PROT_READ | PROT_WRITE) == 0, "mprotect failed");
    std::memset(first, 0xff, inside);
    this->data = reinterpret_cast<T*>(++turn % 5 == 0 ? first : first + inside - bytes);
  }

  Guarded(size_t rows, size_t columns, const auto& make) : Guarded(rows, columns) {
    for (T& value : values()) value = make();
  }

  ~Guarded() { munmap(mapping_, mapped_); }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  std::span<T> values() const { return {this->data, this->rows * this->columns}; }

 private:
  void* mapping_;
  size_t mapped_;
};

}  // namespace amx::check
