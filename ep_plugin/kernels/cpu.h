// What this CPU is, and what it and the operating system allow.
#pragma once

#include <cstddef>
#include <string>

namespace amx {

struct CacheSizes {
  size_t l1;
  size_t l2;
};

CacheSizes cache_sizes();
std::string cpu_name();

// Each returns why the instruction set cannot be used, or nothing if it can.
std::string avx2_obstacle();
std::string avx512_obstacle();
std::string amx_obstacle();

// Asks the kernel, once in a process, for the use of the tile registers. Returns why it refused.
std::string request_tiles();

}  // namespace amx
