// AVX2: int16 products, two multiplies and two adds for 32 of them.
#include "kernels/common/backend_of.h"
#include "kernels/common/fp32_attention.h"
#include "kernels/common/integer_engine.h"

namespace amx::avx2 {
namespace {

static_assert(HWY_TARGET == HWY_AVX2);

// 6 x 2 sums, two weights, the word and one product fill the 16 registers.
constexpr size_t kStripRows = 6;

// In assembly, because the compiler would reorder the integer adds and then spill.
struct Vpmaddwd {
  static HWY_INLINE void multiply_add(Ints& sum0, Ints& sum1, Ints word, Ints weights0,
                                      Ints weights1) {
    __m256i product;
    asm("vpmaddwd %[w0], %[word], %[product]\n\t"
        "vpmaddwd %[w1], %[word], %[word]\n\t"
        "vpaddd %[product], %[sum0], %[sum0]\n\t"
        "vpaddd %[word], %[sum1], %[sum1]"
        : [sum0] "+x"(sum0.raw), [sum1] "+x"(sum1.raw), [word] "+&x"(word.raw),
          [product] "=&x"(product)
        : [w0] "x"(weights0.raw), [w1] "x"(weights1.raw));
  }
};

// AVX2's int8 multiply saturates, and guarding it costs as much as the int16 product. So int8
// weights are widened, and the activations keep their 16 bits.
struct WidenedInt8Engine : IntegerEngine<kStripRows, Vpmaddwd> {
  using Encoding = Int16Encoding;

  static void stage(const std::byte* stored, size_t steps, std::byte* out) {
    const auto order =
        hn::Dup128VecFromValues(kU8, 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
    // A stored row of four inputs becomes two rows of two, so half a stored step fills a step.
    for (size_t step = 0; step < steps; ++step) {
      for (size_t tile = 0; tile < 2; ++tile) {
        const std::byte* from =
            stored + step / 2 * kStepBytes + tile * kTileBytes + step % 2 * kTileBytes / 2;
        std::byte* to = out + step * kStepBytes + tile * kTileBytes;
#pragma GCC unroll 16
        for (size_t byte = 0; byte < kTileBytes / 2; byte += kVectorBytes) {
          const auto quads =
              hn::BitCast(kI16, hn::TableLookupBytes(load_as(kU8, from + byte), order));
          std::byte* first = to + byte + round_down(byte, kTileRowBytes);
          store_bytes(hn::ShiftRight<8>(hn::ShiftLeft<8>(quads)), first);
          store_bytes(hn::ShiftRight<8>(quads), first + kTileRowBytes);
        }
      }
    }
  }
};

constexpr BackendOf<Int16Engine<kStripRows, Vpmaddwd>, WidenedInt8Engine, Fp32Attention> kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::avx2
