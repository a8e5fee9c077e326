// int16 products without VNNI: a multiply and an add for each vector of them. It is compiled for
// AVX2, and again for AVX-512 as avx512bw.
#include "kernels/avx2/strassen_engine.h"
#include "kernels/common/backend_of.h"
#include "kernels/common/fp32_attention.h"

namespace amx::AMX_BACKEND {
namespace {

static_assert(HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3);

// In assembly, because the compiler would reorder the integer adds and then spill.
struct Vpmaddwd {
  static HWY_INLINE void multiply_add(Ints& sum0, Ints& sum1, Ints word, Ints weights0,
                                      Ints weights1) {
    Ints product;
    asm("vpmaddwd %[w0], %[word], %[product]\n\t"
        "vpmaddwd %[w1], %[word], %[word]\n\t"
        "vpaddd %[product], %[sum0], %[sum0]\n\t"
        "vpaddd %[word], %[sum1], %[sum1]"
        : [sum0] "+v"(sum0.raw), [sum1] "+v"(sum1.raw), [word] "+&v"(word.raw),
          [product] "=&v"(product.raw)
        : [w0] "v"(weights0.raw), [w1] "v"(weights1.raw));
  }
};

// AVX2's int8 multiply saturates, and guarding it costs as much as the int16 product. So int8
// weights are widened, and the activations keep their 16 bits.
HWY_INLINE auto int8_as_int16(const std::byte* stored, size_t step, size_t word, size_t column) {
  // A stored word holds two of ours, so a stored step holds two steps.
  const std::byte* from =
      stored + offset_in_panel(step / 2, (step % 2 * kTileRows + word) / 2, column);
  const auto order =
      hn::Dup128VecFromValues(kU8, 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
  const auto both = hn::BitCast(kI16, hn::TableLookupBytes(load_as(kU8, from), order));
  return hn::ShiftRight<8>(word % 2 == 0 ? hn::ShiftLeft<8>(both) : both);
}

// 6 x 2 sums, two weights, the word and a temporary fill AVX2's 16 registers. AVX-512 has 32.
constexpr size_t kStripRows = kLanes == 16 ? 12 : 6;

// Strassen's algorithm stages 7/4 as many weights, which few rows do not repay.
constexpr size_t kFewRows = kLanes == 16 ? 36 : 24;

template <auto load_weights>
using Engines = ByRows<IntegerEngine<Int16Encoding, kStripRows, Vpmaddwd, load_weights>, kFewRows,
                       StrassenEngine<kStripRows, Vpmaddwd, load_weights>>;

constexpr BackendOf<Engines<bf16_as_int16>, Engines<int8_as_int16>, Fp32Attention> kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::AMX_BACKEND
