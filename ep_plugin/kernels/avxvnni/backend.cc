// AVX-VNNI: AVX-512's integer multiplies on AVX2's 16 registers of 256 bits.
#include "kernels/avx2/strassen_engine.h"
#include "kernels/common/attention/int16_engine.h"
#include "kernels/common/attention/vector_scheme.h"
#include "kernels/common/backend_of.h"
#include "kernels/common/vnni.h"

namespace amx::avxvnni {
namespace {

static_assert(HWY_TARGET == HWY_AVX2);

// Golden Cove starts two multiplies a cycle and each takes five, so it needs ten sums or more.
// 6 x 2 of them, two weights and the word leave one register.
constexpr size_t kMr = 6;

// Past this many rows, Strassen's algorithm repays staging 7/4 as many weights.
constexpr size_t kFewRows = 64;

constexpr BackendOf<ByRows<Int16VnniEngine<kMr>, kFewRows,
                           StrassenEngine<kMr, Vpdpwssd, convert_stored<Bf16AsInt16>>>,
                    Always<Int8VnniEngine<kMr>>, VectorAttention<Int16Attention<Vpdpwssd>>>
    kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::avxvnni
