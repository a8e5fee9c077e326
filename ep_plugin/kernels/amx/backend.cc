// AMX: the GEMMs on tiles. It is compiled twice: with AVX-512 for the vector code, as every CPU
// with tiles has that, and with AVX2, for a host that emulates the tile instructions.
#define AMX_TILES

#include "kernels/amx/tile_attention.h"
#include "kernels/amx/tile_engine.h"
#include "kernels/common/backend_of.h"

#if HWY_TARGET == HWY_AVX3
#include "kernels/common/vnni.h"
#endif

namespace amx::AMX_BACKEND {
namespace {

static_assert(HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2);

#if HWY_TARGET == HWY_AVX3
// For a few rows it is quicker to expand int4 in registers than to write it out for the tiles.
constexpr size_t kFewRows = 4;
using Int4Engines = ByRows<Int8VnniEngine<kFewRows>, kFewRows, Int8TileEngine>;
#else
using Int4Engines = Always<Int8TileEngine>;
#endif

constexpr BackendOf<Always<Bf16TileEngine>, Always<Int8TileEngine>, TileAttention, Int4Engines>
    kBackend;

}  // namespace

const Backend* backend() { return &kBackend; }

}  // namespace amx::AMX_BACKEND
