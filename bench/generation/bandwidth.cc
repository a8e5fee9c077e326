// Reads memory and does next to nothing with it.
#include "kernels/common/simd.h"

using namespace amx::portable;

// `size` is a multiple of `streams` cache lines. The streams advance side by side.
extern "C" int32_t read_memory(const std::byte* data, size_t size, size_t streams) {
  const size_t length = size / streams;
  Ints sum = hn::Zero(kI32);
  for (size_t offset = 0; offset < length; offset += amx::kCacheLine) {
    for (size_t stream = 0; stream < streams; ++stream) {
      sum += load_as(kI32, data + stream * length + offset);
    }
  }
  return hn::ReduceSum(kI32, sum);
}
