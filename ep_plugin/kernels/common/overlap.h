// What a thread has under way while it runs an epilogue: the next weights' trip from memory and, on
// the tiles, the next block's product. After each row or so, an epilogue calls advance() with the
// number of results that it has finished.
#pragma once

#include "kernels/common/engine.h"

#ifdef AMX_TILES
#include "kernels/amx/tile_product.h"
#endif

namespace amx::AMX_BACKEND {

#ifdef AMX_TILES
template <class Sum>
using Overlap = TileProduct<Sum>;
#else
template <class Sum>
struct Overlap {
  WeightPrefetcher prefetcher;

  void advance(size_t /*results*/) {}
};
#endif

}  // namespace amx::AMX_BACKEND
