#include "kernels/cpu.h"

#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#endif

#include <cerrno>
#include <initializer_list>
#include <system_error>

namespace amx {

CacheSizes cache_sizes() {
  static const CacheSizes sizes = [] {
    // Many Arm systems report no sizes; these are the smallest of any current server core.
    const auto reported = [](int name, size_t least) {
      const long size = sysconf(name);
      return size > 0 ? static_cast<size_t>(size) : least;
    };
    return CacheSizes{reported(_SC_LEVEL1_DCACHE_SIZE, 32 << 10),
                      reported(_SC_LEVEL2_CACHE_SIZE, 512 << 10)};
  }();
  return sizes;
}

#if defined(__x86_64__)

namespace {

struct Feature {
  const char* name;
  bool present;
};

std::string missing(std::initializer_list<Feature> features) {
  std::string names;
  for (const Feature& feature : features) {
    if (!feature.present) names.append(names.empty() ? "" : ", ").append(feature.name);
  }
  return names.empty() ? names : "this CPU lacks " + names;
}

}  // namespace

// The builtin also checks that the operating system saves the vector registers.
#define AMX_FEATURE(name) Feature{name, __builtin_cpu_supports(name) != 0}

Pipes vector_pipes() { return __builtin_cpu_is("amd") != 0 ? Pipes::kSpareAdders : Pipes::kShared; }

std::string cpu_name() {
  unsigned words[13] = {};
  for (size_t i = 0; i < 3; ++i) {
    unsigned* part = words + 4 * i;
    __get_cpuid(0x80000002 + i, part, part + 1, part + 2, part + 3);
  }
  std::string name = reinterpret_cast<const char*>(words);
  name.erase(name.find_last_not_of(' ') + 1);
  // Clouds give many generations one name, so add the signature: family, model and stepping.
  __get_cpuid(1, words, words + 1, words + 2, words + 3);
  return name + " " + std::to_string(words[0]);
}

std::string avx2_obstacle() {
  return missing({AMX_FEATURE("avx2"), AMX_FEATURE("fma"), AMX_FEATURE("bmi2")});
}

std::string avx512bw_obstacle() {
  return missing({AMX_FEATURE("avx512f"), AMX_FEATURE("avx512bw"), AMX_FEATURE("avx512dq"),
                  AMX_FEATURE("avx512vl")});
}

std::string avx512_obstacle() {
  const std::string vectors = avx512bw_obstacle();
  return vectors.empty() ? missing({AMX_FEATURE("avx512vnni")}) : vectors;
}

std::string amx_obstacle() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  const auto bit = [=](int index) { return (edx >> index & 1) != 0; };
  const std::string tiles =
      missing({{"amx_tile", bit(24)}, {"amx_bf16", bit(22)}, {"amx_int8", bit(25)}});
  return tiles.empty() ? avx512_obstacle() : tiles;
}

std::string request_tiles() {
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr long kTileData = 18;               // XFEATURE_XTILEDATA
  static const int error = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 ? 0 : errno;
  if (error == 0) return {};
  if (error == ENOSPC) {
    return "the kernel refused the tile registers: a thread's signal stack is too small for them";
  }
  return "the kernel or a sandbox refused the tile registers (arch_prctl: " +
         std::generic_category().message(error) + ")";
}

#else

Pipes vector_pipes() { return Pipes::kShared; }
std::string cpu_name() { return "unnamed CPU"; }
std::string avx2_obstacle() { return "this is not an x86-64 CPU"; }
std::string avx512bw_obstacle() { return avx2_obstacle(); }
std::string avx512_obstacle() { return avx2_obstacle(); }
std::string amx_obstacle() { return avx2_obstacle(); }
std::string request_tiles() { return avx2_obstacle(); }

#endif

}  // namespace amx
