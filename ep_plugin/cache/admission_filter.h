// Remembers which starts of rows were computed lately, by their hashes, so that the cache need not
// copy a text's keys and values to learn whether it comes back. A wrong answer only costs time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace amx {

class AdmissionFilter {
 public:
  // The longest starts of a row that were seen before.
  struct Seen {
    size_t in_earlier_run = 0;
    size_t in_this_run = 0;
  };

  void begin_run() { ++run_; }

  // Looks up and records every start of `ids` that is longer than `known`.
  Seen note(std::span<const int64_t> ids, size_t known) {
    table_.resize(kEntries);
    Seen seen;
    uint64_t hash = kMultiplier;
    for (size_t length = 1; length <= ids.size(); ++length) {
      hash = (hash ^ static_cast<uint64_t>(ids[length - 1])) * kMultiplier;
      hash ^= hash >> 32;
      if (length <= known) continue;
      Entry& entry = table_[hash % kEntries];
      const auto tag = static_cast<uint32_t>(hash >> 32);
      if (entry.tag != tag) {
        entry = {tag, run_};
      } else {
        (entry.run == run_ ? seen.in_this_run : seen.in_earlier_run) = length;
      }
    }
    return seen;
  }

 private:
  // Later tokens overwrite entries at random. Any one that survives vouches for all before it.
  static constexpr size_t kEntries = 1 << 17;
  static constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15;

  struct Entry {
    uint32_t tag = 0;
    uint32_t run = 0;
  };

  std::vector<Entry> table_;
  uint32_t run_ = 0;
};

}  // namespace amx
