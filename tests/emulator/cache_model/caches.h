// The private caches of one Sapphire Rapids core. docs/amx.md says what the model leaves out.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <unordered_map>
#include <vector>

namespace emulator {

inline constexpr size_t kLineBytes = 64;
inline constexpr size_t kL1Bytes = 48 << 10;
inline constexpr size_t kL2Bytes = 2 << 20;

enum class Access : uint8_t {
  kLoad,
  kStore,
  kStream,    // TILELOADDT1, which leaves nothing in L1
  kPrefetch,  // into L2
};

// In bytes.
struct Traffic {
  size_t from_l2 = 0;       // to L1, or past it
  size_t to_l2 = 0;         // written back by L1
  size_t from_beyond = 0;   // to L2, from L3 or memory
  size_t to_beyond = 0;     // written back by L2
  size_t weights = 0;       // the part of from_beyond that is weights
  size_t unprefetched = 0;  // the part of from_beyond that a load or a store had to ask for
};

// Set-associative. It evicts the line that was least recently used.
template <size_t kBytes, size_t kWays>
class Cache {
 public:
  struct Outcome {
    bool hit;
    std::optional<uint64_t> written_back;
  };

  bool holds(uint64_t line) const {
    return std::ranges::count(sets_[line % kSets], line, &Way::line) > 0;
  }

  Outcome use(uint64_t line, bool writes) {
    Set& set = sets_[line % kSets];
    const auto way = std::ranges::find(set.begin(), set.end() - 1, line, &Way::line);
    const Way old = *way;
    const bool hit = old.line == line;
    std::copy_backward(set.begin(), way, way + 1);
    set.front() = {line, writes || (hit && old.dirty)};
    return {hit, !hit && old.dirty ? std::optional(old.line) : std::nullopt};
  }

 private:
  static constexpr size_t kSets = kBytes / kLineBytes / kWays;

  struct Way {
    uint64_t line = ~uint64_t{0};
    bool dirty = false;
  };
  using Set = std::array<Way, kWays>;  // from the latest use to the earliest

  std::vector<Set> sets_ = std::vector<Set>(kSets);
};

// L2 is indexed by physical address. Small pages fall on its sets at random, and so crowd some of
// them long before it is full. Frames are drawn in the order of first use, from a fixed seed, so no
// count depends on where the host put things.
class PageTable {  // NOLINT(bugprone-random-generator-seed)
 public:
  static constexpr size_t kPage = 4 << 10;
  static constexpr size_t kHugePage = 2 << 20;

  struct Page {
    uint64_t frame;
    bool holds_weights = false;
  };

  Page& page_of(uintptr_t address) {
    const auto [entry, is_new] = pages_.try_emplace(address / kPage);
    if (is_new) entry->second.frame = fresh_frames() + random_() % kFramesInHugePage;
    return entry->second;
  }

  // `address` is a multiple of kHugePage.
  void map_huge_page(uintptr_t address) {
    const uint64_t first = fresh_frames();
    for (size_t i = 0; i < kFramesInHugePage; ++i) pages_[address / kPage + i] = {first + i};
  }

 private:
  static constexpr size_t kFramesInHugePage = kHugePage / kPage;

  uint64_t fresh_frames() { return next_frame_ += kFramesInHugePage; }

  std::unordered_map<uintptr_t, Page> pages_;
  uint64_t next_frame_ = 0;
  std::mt19937 random_;
};

// Both levels write back, and read a line before they write to it. L2 need not hold what L1 does.
class Caches {
 public:
  PageTable pages;
  Traffic traffic;

  void access(uintptr_t address, Access access) {
    const PageTable::Page& page = pages.page_of(address);
    const uint64_t line = (page.frame * PageTable::kPage + address % PageTable::kPage) / kLineBytes;
    if (access == Access::kStream || access == Access::kPrefetch) {
      if (l1_.holds(line)) return;
    } else {
      const auto [hit, written_back] = l1_.use(line, access == Access::kStore);
      if (hit) return;
      if (written_back) {
        traffic.to_l2 += kLineBytes;
        use_l2(*written_back, true);
      }
    }
    const size_t demanded = access == Access::kPrefetch ? 0 : kLineBytes;
    traffic.from_l2 += demanded;
    if (use_l2(line, false)) return;
    traffic.from_beyond += kLineBytes;
    traffic.unprefetched += demanded;
    if (page.holds_weights) traffic.weights += kLineBytes;
  }

 private:
  bool use_l2(uint64_t line, bool writes) {
    const auto [hit, written_back] = l2_.use(line, writes);
    if (written_back) traffic.to_beyond += kLineBytes;
    return hit;
  }

  Cache<kL1Bytes, 12> l1_;
  Cache<kL2Bytes, 16> l2_;
};

}  // namespace emulator
