// One seeded trial of a back end: it draws the operands, runs a job, and judges the results.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "guarded.h"
#include "kernels/isa.h"
#include "kernels/scratch.h"
#include "kernels/thread_pool.h"

namespace amx::check {

inline constexpr WeightFormat kFormats[] = {WeightFormat::kBf16, WeightFormat::kInt8,
                                            WeightFormat::kInt4};

struct Weights {
  // In int4, what packing left of them, or its error would hide a kernel's.
  Matrix<const float> plain;
  PackedWeights packed;
};

class Trial {
 public:
  Trial(const Isa& isa, unsigned seed)
      : isa_(isa), seed_(seed), format_(kFormats[seed % std::size(kFormats)]), random_(seed) {}

  const Isa& isa() const { return isa_; }
  unsigned seed() const { return seed_; }
  WeightFormat format() const { return format_; }
  const std::string& shapes() const { return shapes_; }

  size_t between(size_t least, size_t most) { return least + random_() % (most - least + 1); }
  bool toss() { return between(0, 1) == 0; }

  // Half of all sizes lie on or beside the edge of a vector or a tile.
  size_t size(size_t most) {
    return toss() ? between(1, most)
                  : std::min(most, 16 * between(1, ceil_div(most, 16)) + between(0, 2) - 1);
  }

  // Everything that these return lives as long as the trial.
  Matrix<float> blank(size_t rows, size_t columns) {
    shapes_ += join(" ", rows, "x", columns);
    return floats_.emplace_back(rows, columns);
  }

  // Uniform, around zero.
  Matrix<float> random(size_t rows, size_t columns, double deviation = 1) {
    const Matrix<float> matrix = blank(rows, columns);
    const auto bound = static_cast<float>(deviation * std::sqrt(3));
    std::generate(matrix[0], matrix[rows],
                  [&] { return std::uniform_real_distribution(-bound, bound)(random_); });
    return matrix;
  }

  Matrix<float> random_or_none(size_t rows, size_t columns, double deviation = 1) {
    return toss() ? random(rows, columns, deviation) : Matrix<float>{};
  }

  const float* vector_or_none(size_t size) { return random_or_none(1, size).data; }

  Activation activation() {
    return static_cast<Activation>(between(0, static_cast<size_t>(Activation::kTanh)));
  }

  Weights pack(Matrix<const float> plain, bool gated = false) {
    const WeightShape shape{plain.rows / (gated ? 2 : 1), plain.columns, format_, gated};
    const std::span bytes = bytes_.emplace_back(1, WeightLayout(shape).size).values();
    pack_weights(plain, shape, bytes);
    shapes_of_weights_.push_back(shape);
    const PackedWeights packed(bytes);
    if (format_ != WeightFormat::kInt4) return {plain, packed};
    const Matrix<float> rounded = floats_.emplace_back(plain.rows, plain.columns);
    for (size_t row = 0; row < plain.rows; ++row) unpack_row(packed, row, rounded[row]);
    return {rounded, packed};
  }

  // They take inputs of unit deviation to outputs of the same.
  Weights random_weights(size_t outputs, size_t inputs, bool gated = false) {
    return pack(random(outputs, inputs, 1 / std::sqrt(inputs)), gated);
  }

  // Runs the job plainly, and then with other threads, blockings and micro-kernels, which must
  // change no bit.
  template <class Job>
  void run(const Job& job, std::initializer_list<Matrix<float>> outputs) {
    const auto result = [&](size_t threads, const Tuning& tuning, Pipes pipes,
                            const Caches& caches) {
      spoil_scratch();
      for (const Matrix<float>& out : outputs) std::fill(out[0], out[out.rows], NAN);
      isa_.backend()->run(job, {ThreadPool(threads), tuning, pipes, caches});
      std::string bits;
      for (const Matrix<float>& out : outputs) {
        bits.append(reinterpret_cast<char*>(out[0]), reinterpret_cast<char*>(out[out.rows]));
      }
      return bits;
    };
    const std::string plain = result(1, {}, Pipes::kShared, shared_caches());
    // Two siblings, whose L2 is so small that these shapes take several blocks and passes.
    const Caches small{{16 << 10, 2}, {size_t{1} << between(13, 17), 2}, 2};
    require(result(2, {}, Pipes::kShared, small) == plain, "the bits change with an L2 of ",
            small.l2.bytes);
    for (const LoopOrder order : {LoopOrder::kActivationsStay, LoopOrder::kWeightsStay}) {
      const Blocking blocking{size(100), size(200), size(200), order};
      const size_t threads = between(1, 3);
      for (const Pipes pipes : {Pipes::kShared, Pipes::kSpareAdders}) {
        if (pipes != Pipes::kShared && isa_.name != "avx512") continue;  // The others ignore it.
        require(
            result(threads, everywhere(blocking), pipes, toss() ? small : shared_caches()) == plain,
            "the bits change with ", threads, " threads and blocks of ", blocking.rows, "x",
            blocking.columns, "x", blocking.depth,
            order == LoopOrder::kWeightsStay ? ", weights staying" : "",
            pipes == Pipes::kSpareAdders ? ", with spare adders" : "");
      }
    }
  }

  // Just once, for a job that prepares another.
  template <class Job>
  void run_plainly(const Job& job) const {
    isa_.backend()->run(job, {ThreadPool(1), {}});
  }

  // `noise` is the deviation that rounding gives to results of about 1. None may be off by six
  // times that, in proportion to its row's largest.
  static void expect(Matrix<const float> actual, double noise, const auto& expected_row) {
    for (size_t row = 0; row < actual.rows; ++row) {
      const std::vector<double> expected = expected_row(row);
      double peak = 1;
      for (const double value : expected) peak = std::max(peak, std::abs(value));
      for (size_t column = 0; column < actual.columns; ++column) {
        require(std::abs(actual[row][column] - expected[column]) <= 6 * noise * peak, "[", row,
                ", ", column, "] is ", actual[row][column], ", and should be ", expected[column]);
      }
    }
  }

 private:
  Tuning everywhere(const Blocking& blocking) const {
    Tuning tuning;
    for (const WeightShape& shape : shapes_of_weights_) {
      for (const size_t rows : kTunedRows) tuning[GemmKey::of(shape, rows)] = blocking;
    }
    return tuning;
  }

  // A kernel that reads working memory which it has not written will find NaN there.
  static void spoil_scratch() {
    constexpr size_t kBuffers = 10;
    constexpr size_t kBytes = 128 << 10;
    Scratch scratch;
    for (size_t i = 0; i < kBuffers; ++i) std::memset(scratch.take<char>(kBytes), 0xff, kBytes);
  }

  const Isa& isa_;
  unsigned seed_;
  WeightFormat format_;
  std::mt19937 random_;
  std::string shapes_;
  std::deque<Guarded<float>> floats_;
  std::deque<Guarded<std::byte>> bytes_;
  std::vector<WeightShape> shapes_of_weights_;
};

}  // namespace amx::check
