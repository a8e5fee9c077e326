// AMX: every GEMM on tiles. It is compiled twice: with AVX-512 for the vector code, as every CPU
// with tiles has that, and with AVX2, for a host that emulates the tile instructions.
#include "kernels/amx/tile_attention.h"
#include "kernels/amx/tile_engine.h"
#include "kernels/common/backend_of.h"

namespace amx::AMX_BACKEND {
namespace {

static_assert(HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2);

constexpr BackendOf<Always<Bf16TileEngine>, Always<Int8TileEngine>, TileAttention> kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::AMX_BACKEND
