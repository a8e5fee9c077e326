// The token tree (plan.h) as a recurrent mixer walks it: in chunks (states.h), each of which lies
// on one path. A row that branches off within a chunk gets a chunk of its own, which goes over the
// shared tokens again. So a state is only ever needed where a chunk ends.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/plan.h"
#include "kernels/states.h"

namespace amx {

class Chunk {
 public:
  // A place holds a token of the run, or zeros, or else a slot of the tree's cached state. Zeros
  // stand before a row's start, and in the holes of its mask.
  static constexpr int32_t kZeros = -1;
  static constexpr int32_t kNone = -1;
  static constexpr ptrdiff_t kHistory = kMostTaps - 1;

  static constexpr int32_t place_for_slot(ptrdiff_t slot) {
    return static_cast<int32_t>(-2 - kHistory - slot);
  }
  static constexpr ptrdiff_t slot_of_place(int32_t place) { return -2 - kHistory - place; }

  Chunk() { places_.fill(kZeros); }

  // From -kHistory on.
  int32_t operator[](ptrdiff_t slot) const { return places_[kHistory + slot]; }
  int32_t& operator[](ptrdiff_t slot) { return places_[kHistory + slot]; }

  size_t first_column = 0;
  // The slots whose results it gives. Those before them are cached, or another chunk's.
  Range own;
  int32_t before = kNone;  // the chunk of its tree that it follows
  // Where the matrices at its end are kept, if a chunk follows it. That may be where it reads them.
  int32_t room = kNone;
  std::vector<StateStore> stores;

 private:
  std::array<int32_t, kHistory + kChunkTokens> places_;
};

// Chunks that need nothing of any others. Each comes after the one that it follows.
struct ChunkTree {
  int32_t state = kNoState;  // the cached one that the first chunk goes on from
  std::vector<Chunk> chunks;
  size_t rooms = 0;
};

// Of the attended tokens of a causal plan.
std::vector<ChunkTree> cut_into_chunks(const Plan& plan);

}  // namespace amx
