// What this CPU is, and what it and the operating system allow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace amx {

struct CacheSizes {
  size_t l1;
  size_t l2;
};

// Whether a core adds wide vectors on the pipes that multiply them, or has further pipes for that.
enum class Pipes : uint8_t { kShared, kSpareAdders };

CacheSizes cache_sizes();
Pipes vector_pipes();
std::string cpu_name();

// Each returns why the instruction set cannot be used, or nothing if it can.
std::string avx2_obstacle();
std::string avx512bw_obstacle();
std::string avx512_obstacle();
std::string amx_obstacle();

// Asks the kernel, once in a process, for the use of the tile registers. Returns why it refused.
std::string request_tiles();

}  // namespace amx
