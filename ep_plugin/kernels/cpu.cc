#include "kernels/cpu.h"

#include <sched.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <ranges>
#include <sstream>
#include <system_error>
#include <vector>

#include "kernels/error.h"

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

Caches read_caches(const std::filesystem::path& folder, std::span<const int> cpus) {
  // Two CPUs share a cache if both give it the same level and the same list of CPUs.
  std::map<std::string, SharedCache> levels[2];
  for (const int cpu : cpus) {
    for (int index = 0;; ++index) {
      const auto cache = folder / join("cpu", cpu) / "cache" / join("index", index);
      size_t level = 0;
      size_t kilobytes = 0;
      std::string type;
      std::string sharers;
      std::ifstream(cache / "level") >> level;
      if (level < 1 || level > 2) break;
      std::ifstream(cache / "type") >> type;
      std::ifstream(cache / "size") >> kilobytes;
      std::ifstream(cache / "shared_cpu_list") >> sharers;
      if (type == "Instruction" || kilobytes == 0 || sharers.empty()) continue;
      ++levels[level - 1]
            .try_emplace(sharers, SharedCache{kilobytes << 10, 0})
            .first->second.threads;
    }
  }
  const auto tightest = [](const std::map<std::string, SharedCache>& caches, size_t otherwise) {
    if (caches.empty()) return SharedCache{otherwise, 1};
    return std::ranges::min(std::views::values(caches), {}, &SharedCache::share);
  };
  return {tightest(levels[0], cache_sizes().l1), tightest(levels[1], cache_sizes().l2),
          cpus.size()};
}

Caches shared_caches() {
  static const Caches caches = [] {
    // Those of the main thread, since a pool may have pinned this one.
    cpu_set_t allowed{};
    sched_getaffinity(getpid(), sizeof allowed, &allowed);
    std::vector<int> cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
    }
    return read_caches("/sys/devices/system/cpu", cpus);
  }();
  return caches;
}

#if defined(__x86_64__)

namespace {

// The builtin also checks that the operating system saves the vector registers.
#define AMX_FEATURE(name) {name, __builtin_cpu_supports(name) != 0}

std::map<std::string, bool> detect_features() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  const auto bit = [=](int index) { return (edx >> index & 1) != 0; };
  const bool avxvnni =
      eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax >> 4 & 1) != 0;
  return {AMX_FEATURE("avx2"),     AMX_FEATURE("fma"),        AMX_FEATURE("bmi2"),
          AMX_FEATURE("avx512f"),  AMX_FEATURE("avx512bw"),   AMX_FEATURE("avx512dq"),
          AMX_FEATURE("avx512vl"), AMX_FEATURE("avx512vnni"), {"amx_tile", bit(24)},
          {"amx_bf16", bit(22)},   {"amx_int8", bit(25)},     {"avxvnni", avxvnni}};
}

}  // namespace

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

namespace {

std::map<std::string, bool> detect_features() {
#if defined(__aarch64__)
  return {{"asimddp", (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0},
          {"bf16", (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0},
          {"i8mm", (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0}};
#else
  return {};
#endif
}

}  // namespace

Pipes vector_pipes() { return Pipes::kShared; }
std::string cpu_name() { return "unnamed CPU"; }
std::string request_tiles() { return "this is not an x86-64 CPU"; }

#endif

std::string missing_features(std::string_view names) {
  static const std::map<std::string, bool> features = detect_features();
  std::istringstream words{std::string(names)};
  std::string missing;
  for (std::string name; words >> name;) {
    const auto found = features.find(name);
    if (found == features.end() || !found->second)
      missing.append(missing.empty() ? "this CPU lacks " : ", ").append(name);
  }
  return missing;
}

}  // namespace amx
