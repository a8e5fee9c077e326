// Each back end's multiply instructions, back to back on registers.
// Every function returns the operations that it carried out, counting a multiply and an add as two.
#include <cstdint>

#include "kernels/amx/tiles.h"

namespace {

constexpr int64_t kSums = 12;  // independent chains, enough to hide any latency

#define AMX_EACH_SUM(instructions) ".irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions "\n.endr"
#define AMX_MULTIPLY_THEN_ADD(v) \
  AMX_EACH_SUM("vpmaddwd " v "12, " v "13, " v "14\nvpaddd " v "14, " v "\\i, " v "\\i")
// It clobbers the vector registers, so the functions that use it hold nothing in them.
#define AMX_REPEAT(rounds, body)                                                                \
  asm volatile("vzeroall\n.p2align 6\n1:\n.rept 4\n" body "\n.endr\ndec %0\njnz 1b\nvzeroupper" \
               : "+r"(rounds)                                                                   \
               :                                                                                \
               : "cc")

template <class Sum>
int64_t tile_peak(int64_t rounds, int64_t inputs) {
  using amx::Tile;
  const amx::TileConfiguration session;
  for (int64_t i = 0; i < rounds; ++i) {
    Tile<0>::add_product<Sum>(Tile<4>(), Tile<6>());
    Tile<1>::add_product<Sum>(Tile<4>(), Tile<7>());
    Tile<2>::add_product<Sum>(Tile<5>(), Tile<6>());
    Tile<3>::add_product<Sum>(Tile<5>(), Tile<7>());
  }
  return rounds * 4 * 2 * 16 * 16 * inputs;
}

}  // namespace

extern "C" {

int64_t amx_bf16(int64_t rounds) { return tile_peak<float>(rounds, 32); }
int64_t amx_int8(int64_t rounds) { return tile_peak<int32_t>(rounds, 64); }

int64_t avx512_bf16(int64_t rounds) {
  const int64_t operations = rounds * 4 * kSums * 2 * 32;
  AMX_REPEAT(rounds, AMX_EACH_SUM("vpdpwssd %%zmm12, %%zmm13, %%zmm\\i"));
  return operations;
}

// A pair of words by Winograd's trick and a single one: three multiplies' work in two.
int64_t avx512_bf16_with_adders(int64_t rounds) {
  const int64_t operations = rounds * 4 * kSums * 3 * 2 * 32;
  AMX_REPEAT(
      rounds,
      AMX_EACH_SUM("vpaddw %%zmm12, %%zmm13, %%zmm14\nvpaddw %%zmm12, %%zmm13, %%zmm15\n"
                   "vpdpwssd %%zmm14, %%zmm15, %%zmm\\i\nvpdpwssd %%zmm12, %%zmm13, %%zmm\\i"));
  return operations;
}

int64_t avx512_int8(int64_t rounds) {
  const int64_t operations = rounds * 4 * kSums * 2 * 64;
  AMX_REPEAT(rounds, AMX_EACH_SUM("vpdpbusd %%zmm12, %%zmm13, %%zmm\\i"));
  return operations;
}

int64_t avx512bw_bf16(int64_t rounds) {
  const int64_t operations = rounds * 4 * kSums * 2 * 32;
  AMX_REPEAT(rounds, AMX_MULTIPLY_THEN_ADD("%%zmm"));
  return operations;
}

int64_t avx512bw_int8(int64_t rounds) { return avx512bw_bf16(rounds); }

int64_t avxvnni_bf16(int64_t rounds) {
  const int64_t operations = rounds * 4 * kSums * 2 * 16;
  AMX_REPEAT(rounds, AMX_EACH_SUM("%{vex%} vpdpwssd %%ymm12, %%ymm13, %%ymm\\i"));
  return operations;
}

int64_t avxvnni_int8(int64_t rounds) {
  const int64_t operations = rounds * 4 * kSums * 2 * 32;
  AMX_REPEAT(rounds, AMX_EACH_SUM("%{vex%} vpdpbusd %%ymm12, %%ymm13, %%ymm\\i"));
  return operations;
}

int64_t avx2_bf16(int64_t rounds) {
  const int64_t operations = rounds * 4 * kSums * 2 * 16;
  AMX_REPEAT(rounds, AMX_MULTIPLY_THEN_ADD("%%ymm"));
  return operations;
}

int64_t avx2_int8(int64_t rounds) { return avx2_bf16(rounds); }
}
