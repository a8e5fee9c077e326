#include "kernels/chunks.h"

#include <utility>

namespace amx {
namespace {

class Cutter {
 public:
  explicit Cutter(const Plan& plan) : plan_(plan) {
    for (size_t token = 0; token < plan.tokens() - plan.padding; ++token) {
      Cursor at = end_of_parent(plan.parents[token]);
      while (std::cmp_less(end_column(at), plan.columns[token])) append(at, Chunk::kZeros);
      append(at, static_cast<int32_t>(token));
      of_token_.push_back(at);
    }
    for (const StateStore& store : plan.state_stores)
      chunk(of_token_[store.token]).stores.push_back(store);
  }

  std::vector<ChunkTree> trees;

 private:
  struct Cursor {
    size_t tree;
    size_t index;
  };

  Chunk& chunk(Cursor at) { return trees[at.tree].chunks[at.index]; }
  size_t end_column(Cursor at) { return chunk(at).first_column + chunk(at).own.end; }

  Cursor add(size_t tree, Chunk chunk) {
    trees[tree].chunks.push_back(std::move(chunk));
    return {tree, trees[tree].chunks.size() - 1};
  }
  Cursor add_tree(int32_t state, Chunk first) {
    trees.emplace_back().state = state;
    return add(trees.size() - 1, std::move(first));
  }

  // A chunk whose last slot holds the parent.
  Cursor end_of_parent(int32_t parent) {
    if (parent == kNoParent) return add_tree(kNoState, {});
    if (parent < 0) return resume(plan_.starts[start_of_parent(parent)]);
    const Cursor at = of_token_[parent];
    const size_t slots = plan_.columns[parent] + 1 - chunk(at).first_column;
    if (chunk(at).own.end == slots) return at;
    Chunk branch = chunk(at);
    branch.own = {slots, slots};
    if (branch.before == Chunk::kNone) return add_tree(trees[at.tree].state, std::move(branch));
    return add(at.tree, std::move(branch));
  }

  Cursor resume(const CachedStart& start) {
    Chunk first;
    first.first_column = chunk_start(start.tokens - 1);
    const size_t slots = start.tokens - first.first_column;
    first.own = {slots, slots};
    for (ptrdiff_t slot = -Chunk::kHistory; std::cmp_less(slot, slots); ++slot)
      first[slot] = Chunk::place_for_slot(slot);
    return add_tree(start.state, std::move(first));
  }

  void append(Cursor& at, int32_t place) {
    if (chunk(at).own.end == kChunkTokens) {
      Chunk next;
      next.first_column = end_column(at);
      next.before = static_cast<int32_t>(at.index);
      for (ptrdiff_t slot = -Chunk::kHistory; slot < 0; ++slot)
        next[slot] = chunk(at)[ptrdiff_t{kChunkTokens} + slot];
      at = add(at.tree, std::move(next));
    }
    chunk(at)[static_cast<ptrdiff_t>(chunk(at).own.end++)] = place;
  }

  const Plan& plan_;
  std::vector<Cursor> of_token_;
};

// A room is free again once the last chunk that reads it has, and that chunk may itself take it.
void assign_rooms(ChunkTree& tree) {
  std::vector<size_t> readers(tree.chunks.size());
  for (const Chunk& chunk : tree.chunks) {
    if (chunk.before != Chunk::kNone) ++readers[chunk.before];
  }
  std::vector<int32_t> free;
  for (size_t index = 0; index < tree.chunks.size(); ++index) {
    Chunk& chunk = tree.chunks[index];
    if (chunk.before != Chunk::kNone && --readers[chunk.before] == 0)
      free.push_back(tree.chunks[chunk.before].room);
    if (readers[index] == 0) continue;
    if (free.empty()) free.push_back(static_cast<int32_t>(tree.rooms++));
    chunk.room = free.back();
    free.pop_back();
  }
}

}  // namespace

std::vector<ChunkTree> cut_into_chunks(const Plan& plan) {
  std::vector<ChunkTree> trees = Cutter(plan).trees;
  for (ChunkTree& tree : trees) assign_rooms(tree);
  return trees;
}

}  // namespace amx
