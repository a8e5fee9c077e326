// Views of row-major matrices, and the index arithmetic that goes with them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace amx {

inline constexpr size_t kCacheLine = 64;

constexpr size_t ceil_div(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
constexpr size_t round_up(size_t value, size_t unit) { return ceil_div(value, unit) * unit; }
constexpr size_t round_down(size_t value, size_t unit) { return value / unit * unit; }

// A row stride of an odd number of cache lines, which spreads a column over all cache sets.
template <class T>
constexpr size_t spread_stride(size_t columns) {
  return (ceil_div(columns * sizeof(T), kCacheLine) | 1) * kCacheLine / sizeof(T);
}

struct Range {
  size_t begin = 0;
  size_t end = 0;

  constexpr size_t size() const { return end - begin; }

  // The part that starts at `first` and holds at most `count` items.
  constexpr Range piece(size_t first, size_t count) const {
    return {first, first + count < end ? first + count : end};
  }

  // One of `parts` nearly equal parts.
  constexpr Range share(size_t index, size_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
};

template <class T>
struct Matrix {
  T* data = nullptr;
  size_t rows = 0;
  size_t columns = 0;
  size_t stride = columns;

  T* operator[](size_t row) const { return data + row * stride; }

  operator Matrix<const T>() const
    requires(!std::is_const_v<T>)
  {
    return {data, rows, columns, stride};
  }
};

// Some rows of a matrix: `count` that are picked, in any order, or else all.
template <class T>
struct Rows {
  Matrix<T> matrix = {};
  const int64_t* picked = nullptr;
  size_t count = matrix.rows;

  bool is_given() const { return matrix.data != nullptr; }
  T* operator[](size_t row) const { return matrix[picked != nullptr ? picked[row] : row]; }

  Rows part(Range rows) const {
    if (picked != nullptr) return {matrix, picked + rows.begin, rows.size()};
    if (!is_given()) return {};
    return {{matrix[rows.begin], rows.size(), matrix.columns, matrix.stride}};
  }

  operator Rows<const T>() const
    requires(!std::is_const_v<T>)
  {
    return {matrix, picked, count};
  }
};

}  // namespace amx
