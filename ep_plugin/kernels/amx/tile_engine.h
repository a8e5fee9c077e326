// The GEMM's engine on the tiles.
#pragma once

#include <immintrin.h>

#include "kernels/amx/tile_product.h"
#include "kernels/common/encodings.h"
#include "kernels/common/engine.h"

namespace amx::AMX_BACKEND {

// The tiles take denormals for zero. The vector code around them does so too, and is spared the
// microcode that each would cost.
class TileThread {
 public:
  TileThread() { _mm_setcsr(callers_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~TileThread() { _mm_setcsr(callers_); }
  TileThread(const TileThread&) = delete;
  TileThread& operator=(const TileThread&) = delete;

 private:
  TileConfiguration configuration_;
  unsigned callers_ = _mm_getcsr();
};

template <class Encoding, class Sum>
struct TileEngine : EngineOf<Encoding, Sum, 2 * kTileRows> {
  using ThreadState = TileThread;
  static constexpr size_t kPrefetchesPerStep = TileProduct<Sum>::kPrefetchesPerStep;
  static constexpr bool kStaged = false;  // Tiles load straight from the mapped file.
  static constexpr bool kUsesTiles = true;
};

using Bf16TileEngine = TileEngine<Bf16Encoding, float>;
using Int8TileEngine = TileEngine<Int8Encoding<0>, int32_t>;

}  // namespace amx::AMX_BACKEND
