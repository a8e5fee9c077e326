// VNNI's two multiplies, at the width of the back end's vectors, and the engines that they make.
#pragma once

#include "kernels/common/streaming_engine.h"

// Left to itself, the assembler picks AVX-512's encoding at any width.
#if HWY_TARGET == HWY_AVX2
#define AMX_VNNI(name) "%{vex%} " name
#else
#define AMX_VNNI(name) name
#endif

namespace amx::AMX_BACKEND {

// In assembly, because around the intrinsics GCC 12 copies every sum to another register and back.
struct Vpdpwssd {
  static HWY_INLINE void multiply_add(Ints& sum, Ints a, Ints b) {
    asm(AMX_VNNI("vpdpwssd %2, %1, %0") : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }

  static HWY_INLINE void multiply_add(Ints& sum0, Ints& sum1, Ints word, Ints weights0,
                                      Ints weights1) {
    multiply_add(sum0, weights0, word);
    multiply_add(sum1, weights1, word);
  }
};

// The weights are the unsigned operand. The sums wrap, and never saturate.
struct Vpdpbusd {
  static HWY_INLINE void multiply_add(Ints& sum, Ints weights, Ints word) {
    asm(AMX_VNNI("vpdpbusd %2, %1, %0") : "+v"(sum.raw) : "v"(weights.raw), "v"(word.raw));
  }

  static HWY_INLINE void multiply_add(Ints& sum0, Ints& sum1, Ints word, Ints weights0,
                                      Ints weights1) {
    multiply_add(sum0, weights0, word);
    multiply_add(sum1, weights1, word);
  }
};

using Int8AsUint8 = OperandsOf<WeightFormat::kInt8, 1, 128>;

template <size_t kMr>
using Int16VnniEngine = StreamingEngine<Int16Encoding, kMr, Vpdpwssd, Bf16AsInt16>;

template <size_t kMr>
using Int8VnniEngine =
    StreamingEngine<Int8Encoding<Int8AsUint8::kBias>, kMr, Vpdpbusd, Int8AsUint8>;

}  // namespace amx::AMX_BACKEND
