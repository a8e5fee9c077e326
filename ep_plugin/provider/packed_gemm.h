// All that a kernel needs, whether it was packed from a graph or read from a saved context.
#pragma once

#include <memory>
#include <new>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace amx {

// Bytes on the heap or in a mapped file, which live for as long as any slice of them.
struct SharedBytes {
  std::shared_ptr<const std::byte> data;
  size_t size = 0;

  // Aligned to a cache line, and written by fill(std::span<std::byte>).
  template <class Fill>
  static SharedBytes make(size_t size, const Fill& fill) {
    static constexpr std::align_val_t kAlignment{kCacheLine};
    const std::shared_ptr<std::byte> data(static_cast<std::byte*>(operator new(size, kAlignment)),
                                          [](void* start) { operator delete(start, kAlignment); });
    fill(std::span(data.get(), size));
    return {data, size};
  }

  std::span<const std::byte> span() const { return {data.get(), size}; }
  SharedBytes slice(size_t offset, size_t count) const {
    return {{data, data.get() + offset}, count};
  }
};

// y = activation(x @ weights.T + bias) + residual, or else Q, K and V side by side.
struct PackedGemm {
  std::string name;                  // for messages
  std::vector<std::string> inputs;   // x, and the residual if there is one
  std::vector<std::string> outputs;  // y, or else Q, K and V
  SharedBytes weights;
  std::vector<float> bias;  // one for each output, or empty
  Activation activation = Activation::kNone;
  size_t kv_width = 0;  // of K, and of V: a whole number of panels, as Q's is; 0 if there is only y
};

}  // namespace amx
