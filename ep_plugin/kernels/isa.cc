#include "kernels/isa.h"

#include <algorithm>

#include "kernels/cpu.h"
#include "kernels/environment.h"
#include "kernels/error.h"

namespace amx {

// Each is defined by a backend.cc, which CMake compiles with that instruction set's flags. None may
// be called on a CPU that lacks its features. These stand in for those that a build leaves out.
#define AMX_DECLARE_BACKEND(name)                            \
  namespace name {                                           \
  [[gnu::weak]] const Backend* backend() { return nullptr; } \
  }

AMX_DECLARE_BACKEND(tiles_avx512)
AMX_DECLARE_BACKEND(tiles_avx2)
AMX_DECLARE_BACKEND(avx512)
AMX_DECLARE_BACKEND(avx512bw)
AMX_DECLARE_BACKEND(avxvnni)
AMX_DECLARE_BACKEND(avx2)
AMX_DECLARE_BACKEND(neonbf16)
AMX_DECLARE_BACKEND(neondot)
AMX_DECLARE_BACKEND(portable)

namespace {

// An emulator traps tile instructions only, so the vector code must be one that the host runs.
const Backend* tile_backend() {
  const bool wide = missing_features("avx512f avx512bw avx512dq avx512vl avx512vnni").empty() &&
                    tiles_avx512::backend() != nullptr;
  return wide ? tiles_avx512::backend() : tiles_avx2::backend();
}

// clang-format off
constexpr Isa kIsas[] = {
    // name, features, then the types for bf16 weights, int8 weights and attention
    {"amx",      "amx_tile amx_bf16 amx_int8 avx512f avx512bw avx512dq avx512vl avx512vnni",
                                                                  "bf16",  "int8",  "bf16",  tile_backend},
    {"avx512",   "avx512f avx512bw avx512dq avx512vl avx512vnni", "int16", "int8",  "int16", avx512::backend},
    {"avx512bw", "avx512f avx512bw avx512dq avx512vl",            "int16", "int16", "fp32",  avx512bw::backend},
    {"avxvnni",  "avx2 fma bmi2 avxvnni",                         "int16", "int8",  "int16", avxvnni::backend},
    {"avx2",     "avx2 fma bmi2",                                 "int16", "int16", "int16", avx2::backend},
    {"neonbf16", "bf16 i8mm",                                     "bf16",  "int8",  "fp32",  neonbf16::backend},
    {"neondot",  "asimddp",                                       "fp32",  "int8",  "fp32",  neondot::backend},
    {"portable", "",                                              "fp32",  "fp32",  "fp32",  portable::backend},
};
// clang-format on

std::string cpu_obstacle(const Isa& isa) {
  const bool emulated = isa.uses_tiles() && is_set("ORT_AMX_EMULATED");
  return missing_features(emulated ? "avx2 fma bmi2" : isa.features);
}

std::string all_names() {
  std::string names;
  for (const Isa& isa : kIsas) {
    names += join(&isa == kIsas ? "" : &isa + 1 == std::end(kIsas) ? " or " : ", ", isa.name);
  }
  return names;
}

}  // namespace

std::string Isa::obstacle() const {
  std::string lacking = cpu_obstacle(*this);
  if (!lacking.empty()) return lacking;
  if (backend() == nullptr) return "this build leaves it out";
  return uses_tiles() ? request_tiles() : "";
}

std::span<const Isa> list_isas() { return kIsas; }

const Isa& find_isa(std::string_view name, std::string_view asker) {
  const Isa* isa = std::ranges::find(kIsas, name, &Isa::name);
  require(isa != std::end(kIsas), asker, " must be ", all_names(), ", not '", name, "'");
  const std::string obstacle = isa->obstacle();
  require(obstacle.empty(), asker, " asks for ", name, ", but ", obstacle);
  return *isa;
}

Selection select_isa() {
  if (const std::string_view name = environment("ORT_AMX_ISA"); !name.empty()) {
    return {find_isa(name), {}};
  }
  const Isa* best = std::ranges::find(kIsas, "", &Isa::obstacle);
  const Isa* best_of_cpu = std::ranges::find(kIsas, "", cpu_obstacle);
  if (best == best_of_cpu) return {*best, {}};
  return {*best, join("running ", best->name, " and not ", best_of_cpu->name, ": ",
                      best_of_cpu->obstacle())};
}

}  // namespace amx
