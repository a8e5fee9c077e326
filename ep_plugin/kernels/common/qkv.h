// Norm, one GEMM for Q, K and V, the heads' norms and the rotary embedding.
#pragma once

#include <numeric>
#include <optional>

#include "kernels/common/head_array.h"
#include "kernels/common/operand.h"
#include "kernels/key_path.h"

namespace amx::AMX_BACKEND {

struct QkvOutput {
  HeadArray q;
  HeadArray kv;
  float query_factor = 1;
};

class HeadEpilogue final : public EpilogueOf<HeadEpilogue> {
 public:
  // It writes the heads that lie in `columns`. `rotary` has the rows of the GEMM's tokens.
  HeadEpilogue(const QkvSpec& qkv, Range columns, Rows<const float> rotary, const QkvOutput& output)
      : qkv_(qkv), columns_(columns), rotary_(rotary), output_(output) {}

  template <class Sum>
  void finish_block(const Sums<Sum>& sums, Overlap<Sum>& overlap) const {
    const auto size = static_cast<uint32_t>(qkv_.heads.size);
    auto column = static_cast<uint32_t>(std::max(columns_.begin, sums.columns.begin));
    const size_t heads_ahead = sums.columns_ahead > 0 ? sums.columns_ahead / size : 0;
    for (size_t head = column / size; column < std::min(columns_.end, sums.columns.end);
         column += size, ++head) {
      with_usual<kPanelColumns>(
          size, [&](auto usual) { finish_head(sums, overlap, head, usual, heads_ahead); });
    }
  }

 private:
  template <class Sum>
  void finish_head(const Sums<Sum>& sums, Overlap<Sum>& overlap, size_t head, size_t size,
                   size_t heads_ahead) const {
    // Copies, which no store of a result can alias.
    const HeadArray array = array_of(head);
    const HeadArray later = array_of(head + heads_ahead);
    const bool is_query = head < qkv_.heads.queries;
    const Norm norm = is_query ? qkv_.query_norm : is_key(head) ? qkv_.key_norm : Norm();
    const Rows<const float> rotary = is_key(head) ? rotary_ : Rows<const float>();
    const Floats factor = splat(is_query ? output_.query_factor : 1);
    const float* bias = qkv_.bias != nullptr ? qkv_.bias + head * size : nullptr;
    const size_t offset = head * size - sums.columns.begin;

    const auto biased = [&](size_t row) {
      return [&, results = sums[row]](auto at) {
        const size_t index = offset + at.index;
        return bias != nullptr ? results.plus(index, at.load(bias)) : results[index];
      };
    };
    const auto put = [&](size_t results, const auto& value_of) {
      for (size_t row = sums.rows.begin; row < sums.rows.end; ++row) {
        const auto value = value_of(row);
        std::byte* to = array.at(row, 0);
        prefetch_to_write(later.at(row + sums.rows_ahead, 0),
                          size * (array.is_bf16 ? sizeof(uint16_t) : sizeof(float)));
        if (array.is_bf16) {
          store_bf16_head<false>(size, [&](auto at) { return value(at) * factor; }, to);
        } else {
          for_each_slot(size, [&](auto at) { at.store(value(at), reinterpret_cast<float*>(to)); });
        }
        overlap.advance(results);
      }
    };
    if (!norm.is_given() && !rotary.is_given()) return put(size, biased);

    const auto place_of = [&](size_t row) {
      return reinterpret_cast<float*>(sums[row].sums + offset);
    };
    for (size_t row = sums.rows.begin; row < sums.rows.end; ++row) {
      norm_and_rotate(biased(row), size, norm, rotary.is_given() ? rotary[row] : nullptr,
                      place_of(row));
      overlap.advance(size - size / 4);
    }
    put(size / 4,
        [&](size_t row) { return [from = place_of(row)](auto at) { return at.load(from); }; });
  }

  bool is_key(size_t head) const { return head < qkv_.heads.queries + qkv_.heads.keys; }

  // With that head as its first.
  HeadArray array_of(size_t head) const {
    const bool is_query = head < qkv_.heads.queries;
    HeadArray array = is_query ? output_.q : output_.kv;
    array.data = array.at(0, is_query ? head : head - qkv_.heads.queries);
    return array;
  }

  // `rotary` holds size / 2 cosines, then the sines.
  static void norm_and_rotate(const auto& value, size_t size, Norm norm, const float* rotary,
                              float* head) {
    Floats squares = splat(0);
    for_each_slot(size, [&](auto at) {
      const Floats x = at.only(value(at));
      squares = hn::MulAdd(x, x, squares);
      at.store(norm.is_given() ? x * at.load(norm.gain) : x, head);
    });
    const float mean = hn::ReduceSum(kF32, squares) / static_cast<float>(size);
    const Floats factor = splat(norm.is_given() ? 1 / std::sqrt(mean + norm.epsilon) : 1);
    if (rotary == nullptr)
      return for_each_slot(size, [&](auto at) { at.store(at.load(head) * factor, head); });
    const size_t half = size / 2;
    for_each_slot(half, [&](auto at) {
      const Floats a = at.load(head);
      const Floats b = at.load(head + half);
      const Floats cosine = at.load(rotary);
      const Floats sine = at.load(rotary + half);
      at.store(hn::NegMulAdd(b, sine, a * cosine) * factor, head);
      at.store(hn::MulAdd(a, sine, b * cosine) * factor, head + half);
    });
  }

  const QkvSpec& qkv_;
  Range columns_;
  Rows<const float> rotary_;
  QkvOutput output_;
};

// The heads in `columns`. The rows of `input` are picked from the run's tokens.
inline void project_heads(const Input& input, const QkvSpec& qkv, Range columns,
                          const QkvOutput& output, const Kernels& kernels) {
  const Rows<const float> rotary{qkv.rotary, input.x.picked, input.x.count};
  for_each_slab(input.x.count, [&](Range slab) {
    Scratch scratch;
    const Operand x = kernels.operand(scratch, slab.size(), qkv.weights);
    x.fill(input.part(slab), kernels);
    QkvOutput part = output;
    if (columns.begin == 0) part.q = output.q.from(slab.begin);
    if (columns.end > qkv.heads.query_width()) part.kv = output.kv.from(slab.begin);
    x.multiply(columns, std::lcm(qkv.heads.size, kPanelColumns), kernels,
               HeadEpilogue(qkv, columns, rotary.part(slab), part));
  });
}

// `queries` picks from the run's tokens too, or else every token of `input` is one.
inline void qkv(const Input& input, const QkvSpec& qkv, std::optional<QueryTokens> queries,
                const QkvOutput& output, const Kernels& kernels) {
  const size_t query_width = qkv.heads.query_width();
  const size_t width = query_width + qkv.heads.kv_width();
  project_heads(input, qkv, {queries ? query_width : 0, width}, output, kernels);
  if (!queries) return;
  const bool is_normed = input.normed.is_given() && input.norm.is_given();
  const Matrix<const float> x =
      is_normed ? Matrix<const float>(input.normed.matrix) : input.x.matrix;
  project_heads({{x, queries->picked, queries->count}, is_normed ? Norm() : input.norm}, qkv,
                {0, query_width}, output, kernels);
}

}  // namespace amx::AMX_BACKEND
