// int16 products without VNNI: a multiply and an add for each vector of them. It is compiled for
// AVX2, and again for AVX-512 as avx512bw.
#include "kernels/avx2/strassen_engine.h"
#include "kernels/common/attention/int16_engine.h"
#include "kernels/common/attention/vector_scheme.h"
#include "kernels/common/backend_of.h"
#include "kernels/common/streaming_engine.h"

namespace amx::AMX_BACKEND {
namespace {

static_assert(HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3);

// In assembly, because the compiler would reorder the integer adds and then spill.
struct Vpmaddwd {
  static HWY_INLINE void multiply_add(Ints& sum, Ints a, Ints b) {
    Ints product;
    asm("vpmaddwd %[b], %[a], %[product]\n\t"
        "vpaddd %[product], %[sum], %[sum]"
        : [sum] "+v"(sum.raw), [product] "=&v"(product.raw)
        : [a] "v"(a.raw), [b] "vm"(b.raw));
  }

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
struct Int8AsInt16 : OperandsOf<WeightFormat::kInt8, 2> {
  static HWY_INLINE Ints part(Ints words, size_t index) {
    const auto order =
        hn::Dup128VecFromValues(kU8, 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
    const auto both = hn::BitCast(kI16, hn::TableLookupBytes(hn::BitCast(kU8, words), order));
    return hn::BitCast(kI32, hn::ShiftRight<8>(index == 0 ? hn::ShiftLeft<8>(both) : both));
  }
};

// 6 x 2 sums, two weights, the word and a temporary fill AVX2's 16 registers. AVX-512 has 32.
constexpr size_t kMr = kLanes == 16 ? 12 : 6;

// Strassen's algorithm stages 7/4 as many weights, which few rows do not repay.
constexpr size_t kFewRows = kLanes == 16 ? 36 : 24;

template <class Operands>
using Engines = ByRows<StreamingEngine<Int16Encoding, kMr, Vpmaddwd, Operands>, kFewRows,
                       StrassenEngine<kMr, Vpmaddwd, convert_stored<Operands>>>;

// With 512 bits a multiply and an add share two ports, and so are no faster than two fp32 FMAs.
using Attention =
    std::conditional_t<kLanes == 16, VectorAttention<>, VectorAttention<Int16Attention<Vpmaddwd>>>;

constexpr BackendOf<Engines<Bf16AsInt16>, Engines<Int8AsInt16>, Attention> kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::AMX_BACKEND
