// The gated delta rule, for one head, a chunk at a time. With S the matrix before the chunk, g_i
// the decay from there through token i, and d_ij that from token j to token i:
//
//   update_i = strength_i * (v_i - g_i * k_i S - sum over j < i of d_ij * (k_i . k_j) * update_j)
//   result_i = g_i * q_i S + sum over j <= i of d_ij * (q_i . k_j) * update_j
//   next S   = g_last * S + sum over j of d_last,j * outer(k_j, update_j)
//
// All that meets S is a GEMM, in fp32. Every sum takes its terms in order, and none has a term from
// a later token, so a token's bits do not depend on how much of its chunk is there.
#pragma once

#include <cmath>

#include "kernels/common/activations.h"
#include "kernels/common/panel_product.h"
#include "kernels/common/recurrence/job.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

class DeltaRuleHead {
  static constexpr size_t kPanelVectors = HWY_REGISTERS / 8;
  static constexpr size_t kPanel = kPanelVectors * kLanes;
  static_assert(RecurrenceShape::kWidestPanel % kPanel == 0 && kChunkTokens % kLanes == 0);

  // Less adds nothing that would show, and its products would be slow denormals.
  static constexpr float kLeastDecay = 0x1p-50F;
  static constexpr float kLengthEpsilon = 1e-6F;

 public:
  DeltaRuleHead(const Recurring& job, const ChunkTree& tree, size_t head)
      : job_(job), tree_(tree), shape_(job.spec.shape), head_(head) {}

  void run() {
    const States& states = job_.spec.states;
    prefetch_inputs(tree_.chunks.front());
    for (const Chunk& chunk : tree_.chunks) {
      const float* matrix = nullptr;  // all zeros
      if (chunk.before != Chunk::kNone) {
        matrix = rooms_[tree_.chunks[chunk.before].room];
      } else if (tree_.state != kNoState && chunk.first_column > 0) {
        matrix = states.matrix(shape_, tree_.state, head_);
      }
      for (const StateStore& store : chunk.stores) {
        if (matrix != nullptr && store.first_slot == 0)
          std::copy_n(matrix, rooms_.columns, states.matrix(shape_, store.state, head_));
      }
      read_tokens(chunk);
      if (&chunk != &tree_.chunks.back()) prefetch_inputs((&chunk)[1]);
      relate_tokens(chunk.own);
      for (size_t column = 0; column < shape_.value_size; column += kPanel) {
        const size_t offset = column * shape_.key_size;
        const float* panel = matrix != nullptr ? matrix + offset : nullptr;
        solve(chunk.own, panel, column);
        if (chunk.room != Chunk::kNone) advance(panel, rooms_[chunk.room] + offset);
      }
      write_results(chunk);
    }
  }

 private:
  // Where this head's parts lie in a token's projection.
  size_t first_query() const {
    return head_ / (shape_.value_heads / shape_.key_heads) * shape_.key_size;
  }
  size_t first_key() const { return shape_.key_heads * shape_.key_size + first_query(); }
  size_t first_output() const { return head_ * shape_.value_size; }
  size_t first_value() const { return 2 * shape_.key_heads * shape_.key_size + first_output(); }

  // Tokens lie pages apart, where the hardware does not look.
  void prefetch_inputs(const Chunk& chunk) const {
    const ChunkInputs inputs(job_, tree_, chunk);
    for (const float* row : inputs.all()) {
      prefetch(row + first_key(), shape_.key_size);
      prefetch(row + first_value(), shape_.value_size);
      prefetch(row + shape_.channels + head_);
      prefetch(row + shape_.channels + shape_.value_heads + head_);
    }
    for_each_own_token(chunk, [&](size_t /*slot*/, size_t token) {
      prefetch(job_.projected[token] + first_query(), shape_.key_size);
      prefetch(job_.projected[token] + shape_.inputs() + first_output(), shape_.value_size);
      prefetch(job_.out[token] + first_output(), shape_.value_size);
    });
  }

  // The row of `probes_` with a slot's query. Before the queries lie the keys of all slots.
  static size_t query_row(Range own, size_t slot) { return own.end + slot - own.begin; }

  AMX_KERNEL void read_tokens(const Chunk& chunk) {
    const ChunkInputs inputs(job_, tree_, chunk);
    const auto activate = [&](size_t slot, size_t first, size_t size, float* to) {
      for_each_slot(
          size, [&](auto at) { store(silu(inputs.convolved(slot, first, at)), to + at.index); });
    };
    const auto probe = [&](size_t slot, size_t first, float length, float* to) {
      activate(slot, first, shape_.key_size, to);
      const Floats factor =
          splat(length / std::sqrt(dot(to, to, shape_.key_size) + kLengthEpsilon));
      for (size_t i = 0; i < shape_.key_size; i += kLanes) store(load(to + i) * factor, to + i);
    };
    const float query_length = 1 / std::sqrt(static_cast<float>(shape_.key_size));
    for (size_t slot = 0; slot < chunk.own.end; ++slot) {
      probe(slot, first_key(), 1, probes_[slot]);
      if (slot >= chunk.own.begin)
        probe(slot, first_query(), query_length, probes_[query_row(chunk.own, slot)]);
      activate(slot, first_value(), shape_.value_size, values_[slot]);

      const float* scalars = inputs[slot] + shape_.channels + head_;
      const float step = scalars[shape_.value_heads] + job_.spec.step_bias[head_];
      const float softplus = std::max(step, 0.0F) + std::log1p(std::exp(-std::abs(step)));
      strengths_[slot] = 1 / (1 + std::exp(-scalars[0]));
      decays_[slot] = std::exp(-job_.spec.rates[head_] * softplus);
    }
  }

  // Makes `weights_` d_ij times the product of probe i and key j, and `decays_` g_i.
  AMX_KERNEL void relate_tokens(Range own) {
    for (size_t first = 0; first < kChunkTokens; first += kLanes) {
      for (size_t channel = 0; channel < shape_.key_size; channel += kLanes) {
        Floats square[kLanes];
        unrolled<kLanes>([&](auto i) {
          square[i] = first + i < own.end ? load(probes_[first + i] + channel) : splat(0);
        });
        transpose(square);
        unrolled<kLanes>([&](auto i) { store(square[i], keys_[channel + i] + first); });
      }
    }
    multiply_panel<kChunkTokens / kLanes>(
        probes(own), keys_.data,
        [&](size_t row, size_t column, Floats sums) { store(sums, weights_[row] + column); });

    std::ranges::fill(since_, 0.0F);
    for (size_t slot = 0; slot < own.end; ++slot) {
      const float decay = decays_[slot] < kLeastDecay ? 0 : decays_[slot];
      const float whole = slot > 0 ? decays_[slot - 1] * decay : decay;
      decays_[slot] = whole < kLeastDecay ? 0 : whole;
      for (size_t i = 0; i < kChunkTokens; i += kLanes) {
        const Floats earlier = load(since_ + i) * splat(decay);
        const auto is_own = hn::Iota(kF32, i) == splat(static_cast<float>(slot));
        const Floats since = hn::IfThenElse(
            is_own, splat(1), hn::IfThenZeroElse(earlier < splat(kLeastDecay), earlier));
        store(since, since_ + i);
        const auto weigh = [&](float* row) { store(load(row + i) * since, row + i); };
        weigh(weights_[slot]);
        if (slot >= own.begin) weigh(weights_[query_row(own, slot)]);
      }
    }
    for (size_t channel = 0; channel < shape_.key_size; ++channel) {
      for (size_t i = 0; i < kChunkTokens; i += kLanes)
        store(load(keys_[channel] + i) * load(since_ + i), keys_[channel] + i);
    }
  }

  // One panel of the updates, and of the results, which take the place of the values.
  AMX_KERNEL void solve(Range own, const float* panel, size_t first_column) {
    Matrix<const float> readers = probes(own);
    if (panel == nullptr) readers.columns = 0;
    multiply_panel<kPanelVectors>(readers, panel, [&](size_t row, size_t column, Floats sums) {
      store(sums, recalled_[row] + column);
    });
    // What the matrix gives a probe after the first updates of the chunk.
    const auto recall = [&](size_t row, size_t slot, size_t updates, const auto& use) {
      multiply_panel<kPanelVectors>(
          {weights_[row], 1, updates}, updates_.data, [&](size_t, size_t column, Floats sums) {
            use(column, hn::MulAdd(splat(decays_[slot]), load(recalled_[row] + column), sums));
          });
    };
    for (size_t slot = 0; slot < own.end; ++slot) {
      float* values = values_[slot] + first_column;
      recall(slot, slot, slot, [&](size_t column, Floats known) {
        store((load(values + column) - known) * splat(strengths_[slot]), updates_[slot] + column);
      });
      if (slot < own.begin) continue;
      recall(query_row(own, slot), slot, slot + 1,
             [&](size_t column, Floats result) { store(result, values + column); });
    }
  }

  // `next` may be `panel` itself.
  AMX_KERNEL void advance(const float* panel, float* next) const {
    const Floats decay = splat(decays_[kChunkTokens - 1]);
    multiply_panel<kPanelVectors>(
        {keys_.data, shape_.key_size, kChunkTokens}, updates_.data,
        [=](size_t row, size_t column, Floats sums) {
          const size_t at = row * kPanel + column;
          store(panel != nullptr ? hn::MulAdd(decay, load(panel + at), sums) : sums, next + at);
        });
  }

  AMX_KERNEL void write_results(const Chunk& chunk) const {
    for_each_own_token(chunk, [&](size_t slot, size_t token) {
      const float* gates = job_.projected[token] + shape_.inputs() + first_output();
      float* out = job_.out[token] + first_output();
      Moments moments;
      moments.find_factor(values_[slot], shape_.value_size, job_.spec.norm.epsilon);
      for_each_normed(values_[slot], shape_.value_size, job_.spec.norm, moments,
                      [=](auto at, Floats y) { at.store(y * silu(at.load(gates)), out); });
    });
  }

  Matrix<const float> probes(Range own) const {
    return {probes_.data, own.end + own.size(), shape_.key_size, probes_.stride};
  }

  Matrix<float> take(size_t rows, size_t columns) {
    return {scratch_.take<float>(rows * columns), rows, columns};
  }
  // What lies past a row's end is computed with the rest, and had better be no denormal.
  Matrix<float> take_zeros(size_t rows, size_t columns) {
    const Matrix<float> matrix = take(rows, columns);
    std::fill(matrix[0], matrix[rows], 0.0F);
    return matrix;
  }

  const Recurring& job_;
  const ChunkTree& tree_;
  const RecurrenceShape shape_;
  const size_t head_;

  Scratch scratch_;
  Matrix<float> rooms_ = take(tree_.rooms, shape_.key_size* round_up(shape_.value_size, kPanel));
  Matrix<float> probes_ = take(2 * kChunkTokens, spread_stride<float>(shape_.key_size));
  // Transposed, and then decayed to the chunk's last token.
  Matrix<float> keys_ = take(round_up(shape_.key_size, kLanes), kChunkTokens);
  Matrix<float> values_ = take_zeros(kChunkTokens, round_up(shape_.value_size, kPanel));
  Matrix<float> weights_ = take(2 * kChunkTokens, kChunkTokens);
  Matrix<float> recalled_ = take(2 * kChunkTokens, kPanel);
  Matrix<float> updates_ = take(kChunkTokens, kPanel);
  float strengths_[kChunkTokens] = {};
  float decays_[kChunkTokens] = {};
  float since_[kChunkTokens] = {};  // d_ij for the last i
};

}  // namespace amx::AMX_BACKEND
