// The activations of one GEMM, encoded for an engine, and what becomes of that GEMM's sums. The
// steps of a layer are written against these, whichever engine multiplies.
#pragma once

#include <type_traits>

#include "kernels/backend.h"
#include "kernels/common/encodings.h"
#include "kernels/common/overlap.h"
#include "kernels/scratch.h"

namespace amx::AMX_BACKEND {

// A block of finished sums.
template <class Sum>
struct Sums {
  Range rows;
  Range columns;
  Sum* data;
  size_t stride;
  const RowScale* row_scales;
  const float* column_scales;

  // The block that comes next lies so far on. Its results' places are worth a prefetch, as they lie
  // pages apart. It may have fewer rows or columns, or none.
  size_t rows_ahead = 0;  // modulo 2^64
  size_t columns_ahead = 0;

  // One row's results. They may be read, harmlessly, up to a vector past `columns`.
  struct Row {
    Sum* sums;
    const float* scales;
    RowScale scale;

    // `offset` counts from the block's first column.
    HWY_INLINE Floats operator[](size_t offset) const {
      return unscaled(offset) * load(scales + offset);
    }
    HWY_INLINE Floats plus(size_t offset, Floats bias) const {
      return hn::MulAdd(unscaled(offset), load(scales + offset), bias);
    }
    HWY_INLINE Floats unscaled(size_t offset) const {
      if constexpr (std::is_same_v<Sum, float>) {
        return load(sums + offset);
      } else {
        const Ints sum = hn::LoadU(kI32, sums + offset) - hn::Set(kI32, scale.offset);
        return hn::ConvertTo(kF32, sum) * splat(scale.scale);
      }
    }
  };

  HWY_INLINE Row operator[](size_t row) const {
    return {data + (row - rows.begin) * stride, column_scales + columns.begin,
            std::is_same_v<Sum, float> ? RowScale() : row_scales[row]};
  }
};

// It gets every result once, while that is in the cache, and may overwrite the sums.
class Epilogue {
 public:
  virtual void finish(const Sums<float>& sums, Overlap<float>& overlap) const = 0;
  virtual void finish(const Sums<int32_t>& sums, Overlap<int32_t>& overlap) const = 0;

 protected:
  ~Epilogue() = default;
};

// For a class with one template, finish_block(), for both kinds of sum.
template <class Self>
class EpilogueOf : public Epilogue {
 public:
  // The block is copied, so that no store of a result can alias it.
  AMX_KERNEL void finish(const Sums<float>& sums, Overlap<float>& overlap) const final {
    self().finish_block(Sums<float>(sums), overlap);
  }
  AMX_KERNEL void finish(const Sums<int32_t>& sums, Overlap<int32_t>& overlap) const final {
    self().finish_block(Sums<int32_t>(sums), overlap);
  }

 private:
  friend Self;
  EpilogueOf() = default;

  const Self& self() const { return static_cast<const Self&>(*this); }
};

// The rows that a GEMM multiplies: norm(x), which is also kept in `normed` if that is given.
struct Input {
  Rows<const float> x;
  Norm norm = {};
  Rows<float> normed = {};

  Input part(Range rows) const { return {x.part(rows), norm, normed.part(rows)}; }
};

class Operand;

// An engine's whole GEMM. gemm.h makes one of each.
class Gemm {
 public:
  virtual KernelShape shape() const = 0;
  // Whether its strips are tiles of bf16 rows, any step of which can be written on its own.
  virtual bool takes_bf16_tiles() const = 0;
  virtual void encode(const Input& input, const Operand& x, const Executor& executor) const = 0;
  virtual void multiply(const Operand& x, Range columns, size_t unit, const Context& context,
                        const Epilogue& epilogue) const = 0;

 protected:
  ~Gemm() = default;
};

// A view. Its rows lie in strips.
class Operand {
 public:
  Operand(Scratch& scratch, const Gemm& gemm, size_t rows, const PackedWeights& weights)
      : gemm_(&gemm),
        weights_(&weights),
        rows_(rows),
        strip_rows_(gemm.shape().mr),
        strip_bytes_(gemm.shape().planes * gemm.shape().strip_bytes * weights.depth()),
        data_(scratch.take<std::byte>(ceil_div(rows, strip_rows_) * strip_bytes_)),
        scales_(scratch.take<RowScale>(rows)) {}

  size_t rows() const { return rows_; }
  const PackedWeights& weights() const { return *weights_; }
  std::byte* strip(size_t index) const { return data_ + index * strip_bytes_; }
  RowScale* scales() const { return scales_; }

  // They begin with a strip.
  Operand part(Range rows) const {
    Operand part = *this;
    part.rows_ = rows.size();
    part.data_ = strip(rows.begin / strip_rows_);
    part.scales_ += rows.begin;
    return part;
  }

  void fill(const Input& input, const Context& context) const {
    gemm_->encode(input, *this, context.executor);
  }

  // If so, whoever computes the rows can do without fill(): it multiplies them by the weights'
  // input scales, and writes them with store_tile_rows().
  bool is_bf16_tiles() const { return gemm_->takes_bf16_tiles(); }
  std::byte* tile_row(size_t row, size_t input) const {
    constexpr size_t kSide = 2 * kTileRows;
    return strip(row / kSide) + input / kSide * kStepBytes + row % kSide * kTileRowBytes;
  }

  // For at least `columns`. The blocks that the epilogue gets begin at multiples of `unit`, which
  // is a whole number of panels.
  void multiply(Range columns, size_t unit, const Context& context,
                const Epilogue& epilogue) const {
    gemm_->multiply(*this, columns, unit, context, epilogue);
  }

 private:
  const Gemm* gemm_;
  const PackedWeights* weights_;
  size_t rows_;
  size_t strip_rows_;
  size_t strip_bytes_;
  std::byte* data_;
  RowScale* scales_;
};

// Writes value(slot) for `size` inputs of a row, and zeros to the end of their last step.
template <bool kAnyNan = false, class Value>
inline void store_tile_rows(size_t size, const Value& value, std::byte* tile_row) {
  constexpr size_t kInputs = Bf16Encoding::kStepInputs;
  for_each_pair(size, round_up(size, kInputs), value, [=](size_t i, Floats first, Floats second) {
    store_bytes(round_to_bf16<kAnyNan>(first, second),
                tile_row + i / kInputs * kStepBytes + i % kInputs * sizeof(uint16_t));
  });
}

// What the steps of a layer run with: the caller's context, and the back end's engines.
struct Kernels : Context {
  const Gemm& (*gemm_for)(WeightFormat format, size_t rows, Pipes pipes);

  Operand operand(Scratch& scratch, size_t rows, const PackedWeights& weights) const {
    return {scratch, gemm_for(weights.format, rows, pipes), rows, weights};
  }
};

// Calls visit(rows) for equal slabs of rows.
template <class Visit>
void for_each_slab(size_t rows, const Visit& visit) {
  constexpr size_t kWholeStrips = 96;  // of any engine
  if (rows == 0) return;
  const size_t size = round_up(ceil_div(rows, ceil_div(rows, kSlabRows)), kWholeStrips);
  for (size_t first = 0; first < rows; first += size) visit(Range{0, rows}.piece(first, size));
}

}  // namespace amx::AMX_BACKEND
