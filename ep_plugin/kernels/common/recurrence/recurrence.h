// The recurrent mixers, between their two projections, as tasks.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "kernels/common/linear.h"
#include "kernels/common/recurrence/delta_rule.h"

namespace amx::AMX_BACKEND {

// Calls visit(tree, chunk) for each, on any thread.
template <class Visit>
void for_each_chunk(std::span<const ChunkTree> trees, const Context& context, const Visit& visit) {
  std::vector<std::pair<const ChunkTree*, const Chunk*>> all;
  for (const ChunkTree& tree : trees) {
    for (const Chunk& chunk : tree.chunks) all.emplace_back(&tree, &chunk);
  }
  share_out(context.executor, all.size(), 8, [&](Range run) {
    for (size_t i = run.begin; i < run.end; ++i) visit(*all[i].first, *all[i].second);
  });
}

// It touches no other slot, which another run may be reading.
inline void store_inputs(const Recurring& job, const ChunkInputs& inputs, const StateStore& store) {
  const RecurrenceShape& shape = job.spec.shape;
  const auto history = static_cast<ptrdiff_t>(shape.history());
  const auto last = static_cast<ptrdiff_t>(job.plan.columns[store.token] % kChunkTokens);
  for (ptrdiff_t slot = store.first_slot > 0 ? store.first_slot : -history; slot <= last; ++slot) {
    std::copy_n(inputs.all()[history + slot], shape.inputs(),
                job.spec.states.inputs(shape, store.state, slot));
  }
}

// B * x
inline AMX_KERNEL void gate_input(const float* projected, size_t size, float* to) {
  for_each_slot(size,
                [=](auto at) { at.store(at.load(projected) * at.load(projected + 2 * size), to); });
}

// C * convolution(B * x)
inline AMX_KERNEL void convolve(const Recurring& job, const Chunk& chunk,
                                const ChunkInputs& inputs) {
  const size_t size = job.spec.shape.channels;
  for_each_own_token(chunk, [&](size_t slot, size_t token) {
    const float* gates = job.projected[token] + size;
    float* out = job.out[token];
    for_each_slot(size,
                  [&](auto at) { at.store(at.load(gates) * inputs.convolved(slot, 0, at), out); });
  });
}

// `trees` are those of the job's plan.
inline void recur(const RecurrenceJob& given, std::span<const ChunkTree> trees,
                  const Context& context) {
  const RecurrenceShape& shape = given.recurrence.shape;
  const size_t tokens = given.plan.tokens();
  Scratch scratch;
  auto* zeros = scratch.take<float>(shape.inputs());
  std::fill_n(zeros, shape.inputs(), 0.0F);
  Recurring job{given.recurrence, given.plan, given.x, given.x, zeros, given.out};
  if (!shape.is_delta_rule()) {
    const Matrix<float> gated = take_matrix(scratch, tokens, shape.channels);
    for_each_row(tokens, context,
                 [&](size_t token) { gate_input(given.x[token], shape.channels, gated[token]); });
    job.inputs = gated;
  }

  for_each_chunk(trees, context, [&](const ChunkTree& tree, const Chunk& chunk) {
    const ChunkInputs inputs(job, tree, chunk);
    for (const StateStore& store : chunk.stores) store_inputs(job, inputs, store);
    if (!shape.is_delta_rule()) convolve(job, chunk, inputs);
  });
  const size_t heads = shape.value_heads;
  share_out(context.executor, trees.size() * heads, 1, [&](Range task) {
    DeltaRuleHead(job, trees[task.begin / heads], task.begin % heads).run();
  });
  // The models put zeros in the place of padding, which close its gates.
  for (size_t token = tokens - given.plan.padding; token < tokens; ++token)
    std::fill_n(given.out[token], shape.outputs(), 0.0F);
}

}  // namespace amx::AMX_BACKEND
