#include "kernels/isa.h"

#include <algorithm>

#include "kernels/cpu.h"
#include "kernels/environment.h"
#include "kernels/error.h"

namespace amx {

// Each is defined by a backend.cc, which CMake compiles with that instruction set's flags. None may
// be called before its obstacles are ruled out.
#define AMX_DECLARE_BACKEND(name) \
  namespace name {                \
  const Backend* backend();       \
  }
#if defined(__x86_64__)
#define AMX_X86_BACKEND(name) AMX_DECLARE_BACKEND(name)
#else
#define AMX_X86_BACKEND(name)                  \
  namespace name {                             \
  const Backend* backend() { return nullptr; } \
  }
#endif

AMX_X86_BACKEND(tiles_avx512)
AMX_X86_BACKEND(tiles_avx2)
AMX_X86_BACKEND(avx512)
AMX_X86_BACKEND(avx512bw)
AMX_X86_BACKEND(avx2)
AMX_DECLARE_BACKEND(portable)

namespace {

Isa offer(std::string_view name, const Backend* (*backend)(), std::string obstacle) {
  return {name, obstacle.empty() ? backend() : nullptr, std::move(obstacle)};
}

std::string tile_obstacle() {
  return is_set("ORT_AMX_EMULATED") ? avx2_obstacle() : amx_obstacle();
}

Isa offer_amx() {
  const std::string obstacle = tile_obstacle();
  // An emulator traps tile instructions only, so the vector code must be one that the host runs.
  return offer("amx", avx512_obstacle().empty() ? tiles_avx512::backend : tiles_avx2::backend,
               obstacle.empty() ? request_tiles() : obstacle);
}

}  // namespace

std::vector<Isa> list_isas() {
  return {offer_amx(), offer("avx512", avx512::backend, avx512_obstacle()),
          offer("avx512bw", avx512bw::backend, avx512bw_obstacle()),
          offer("avx2", avx2::backend, avx2_obstacle()), offer("portable", portable::backend, "")};
}

Isa find_isa(std::string_view name) {
  const std::vector<Isa> isas = list_isas();
  const auto isa = std::ranges::find(isas, name, &Isa::name);
  require(isa != isas.end(), "ORT_AMX_ISA must be amx, avx512, avx512bw, avx2 or portable, not '",
          name, "'");
  require(isa->backend != nullptr, "ORT_AMX_ISA asks for ", name, ", but ", isa->obstacle);
  return *isa;
}

Selection select_isa() {
  if (const std::string_view name = environment("ORT_AMX_ISA"); !name.empty()) {
    return {find_isa(name), {}};
  }
  const std::vector<Isa> isas = list_isas();
  const Isa& amx = isas.front();
  const Isa& best =
      *std::ranges::find_if(isas, [](const Isa& isa) { return isa.backend != nullptr; });
  const bool refused = amx.backend == nullptr && tile_obstacle().empty();
  return {best, refused ? join("running ", best.name, " and not amx: ", amx.obstacle) : ""};
}

}  // namespace amx
