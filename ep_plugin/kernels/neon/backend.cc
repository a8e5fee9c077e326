// Arm's dot products. It is compiled as neonbf16, for cores with the matrix multiplies, and as
// neondot, for those that have only the int8 dot product.
#include "kernels/common/attention/vector_scheme.h"
#include "kernels/common/backend_of.h"

#if defined(__ARM_FEATURE_MATMUL_INT8)
#include "kernels/neon/matrix_engine.h"
#else
#include "kernels/neon/dot_engine.h"
#include "kernels/portable/fp32_engine.h"
#endif

namespace amx::AMX_BACKEND {
namespace {

#if defined(__ARM_FEATURE_MATMUL_INT8)
using Bf16Engine = MatrixEngine<Bfmmla>;
using Int8Engine = MatrixEngine<Smmla>;
#else
using Bf16Engine = Fp32Engine<WeightFormat::kBf16>;
using Int8Engine = DotEngine;
#endif

constexpr BackendOf<Always<Bf16Engine>, Always<Int8Engine>, VectorAttention<>> kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::AMX_BACKEND
