// AVX-512 with VNNI: one instruction for 32 int16 products, or for 64 int8 products.
#include "kernels/avx512/winograd_engine.h"
#include "kernels/common/attention/int16_engine.h"
#include "kernels/common/attention/vector_scheme.h"
#include "kernels/common/backend_of.h"
#include "kernels/common/vnni.h"

namespace amx::avx512 {
namespace {

static_assert(HWY_TARGET == HWY_AVX3);

// 12 x 2 sums leave 8 of the 32 registers, and draw 11 bytes of weights a cycle, which L2 can give.
constexpr size_t kMr = 12;

constexpr BackendOf<ByPipes<Int16VnniEngine<kMr>, WinogradEngine<convert_stored<Bf16AsInt16>>>,
                    Always<Int8VnniEngine<kMr>>, VectorAttention<Int16Attention<Vpdpwssd>>>
    kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::avx512
