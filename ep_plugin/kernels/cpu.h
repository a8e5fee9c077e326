// What this CPU is, and what it and the operating system allow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace amx {

struct CacheSizes {
  size_t l1;
  size_t l2;
};

struct SharedCache {
  size_t bytes;
  size_t threads;  // the CPUs that share it, of those that the process may use

  size_t share() const { return bytes / threads; }
};

// Where cores differ, each level is that of the core which leaves a thread the least.
struct Caches {
  SharedCache l1;
  SharedCache l2;
  size_t cpus;  // all that the process may use

  // For a thread that works on its own, beside others.
  Caches of_one_thread() const { return {{l1.share(), 1}, {l2.share(), 1}, 1}; }
};

// Whether a core adds wide vectors on the pipes that multiply them, or has further pipes for that.
enum class Pipes : uint8_t { kShared, kSpareAdders };

// As the C library reports them. They name the CPU in a tuning file.
CacheSizes cache_sizes();
Caches shared_caches();
// From Linux's folder of CPUs. A level that it does not describe has the size above, unshared.
Caches read_caches(const std::filesystem::path& folder, std::span<const int> cpus);

Pipes vector_pipes();
std::string cpu_name();

// Takes the names of features, with spaces between. Returns a sentence that
// lists those which this CPU or its operating system lacks, or nothing.
std::string missing_features(std::string_view names);

// Asks the kernel, once in a process, for the use of the tile registers. Returns why it refused.
std::string request_tiles();

}  // namespace amx
