#pragma once

#include <algorithm>

#include "ops/operator.h"

namespace amx {

class UnpackTokens {
 public:
  static constexpr const char* kName = "UnpackTokens";
  enum Input : uint8_t { kX, kRows };
  static constexpr Port kInputs[] = {{"x"}, {"rows", kInt64}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr auto kAttributes = kNoAttributes;

  explicit UnpackTokens(const Attributes& /*attributes*/) {}

  static void compute(const Call& call) {
    const auto x = call.matrix(kX);
    const auto rows = call.cell_rows(kRows, x.rows);
    float* out = call.output(0, {rows.rows, rows.columns, x.columns});
    for (const int64_t row : std::span(rows.data, rows.rows * rows.columns)) {
      out = row == -1 ? std::fill_n(out, x.columns, 0.0F) : std::copy_n(x[row], x.columns, out);
    }
  }
};

}  // namespace amx
