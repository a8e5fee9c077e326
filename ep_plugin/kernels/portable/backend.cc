// Any CPU: fp32 products on the vectors that every model of its kind has, SSE2 or NEON.
#include "kernels/common/attention/vector_scheme.h"
#include "kernels/common/backend_of.h"
#include "kernels/portable/fp32_engine.h"

namespace amx::portable {
namespace {

constexpr BackendOf<Always<Fp32Engine<WeightFormat::kBf16>>,
                    Always<Fp32Engine<WeightFormat::kInt8>>, VectorAttention<>>
    kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::portable
