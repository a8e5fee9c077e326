// AVX-512 with VNNI: one instruction for 32 int16 products, or for 64 int8 products.
#include "kernels/avx512/winograd_engine.h"
#include "kernels/common/backend_of.h"
#include "kernels/common/fp32_attention.h"
#include "kernels/common/integer_engine.h"

namespace amx::avx512 {
namespace {

static_assert(HWY_TARGET == HWY_AVX3);

// 12 x 2 sums leave 8 of the 32 registers, and draw 11 bytes of weights a cycle, which L2 can give.
constexpr size_t kStripRows = 12;

// In assembly, because around the intrinsics GCC 12 copies every sum to another register and back.
struct Vpdpwssd {
  static HWY_INLINE void multiply_add(Ints& sum0, Ints& sum1, Ints word, Ints weights0,
                                      Ints weights1) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum0.raw) : "v"(weights0.raw), "v"(word.raw));
    asm("vpdpwssd %2, %1, %0" : "+v"(sum1.raw) : "v"(weights1.raw), "v"(word.raw));
  }
};

// The weights are the unsigned operand. The sums wrap, and never saturate.
struct Vpdpbusd {
  static HWY_INLINE void multiply_add(Ints& sum0, Ints& sum1, Ints word, Ints weights0,
                                      Ints weights1) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum0.raw) : "v"(weights0.raw), "v"(word.raw));
    asm("vpdpbusd %2, %1, %0" : "+v"(sum1.raw) : "v"(weights1.raw), "v"(word.raw));
  }
};

constexpr uint8_t kWeightBias = 128;

HWY_INLINE auto int8_as_uint8(const std::byte* stored, size_t step, size_t word, size_t column) {
  return load_stored(kU8, stored, step, word, column) + hn::Set(kU8, kWeightBias);
}

constexpr BackendOf<
    ByPipes<IntegerEngine<Int16Encoding, kStripRows, Vpdpwssd, bf16_as_int16>,
            WinogradEngine<bf16_as_int16>>,
    Always<IntegerEngine<Int8Encoding<kWeightBias>, kStripRows, Vpdpbusd, int8_as_uint8>>,
    Fp32Attention>
    kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::avx512
