#pragma once

#include <cmath>

#include "ops/operator.h"

namespace amx {

class RotaryTable {
 public:
  static constexpr const char* kName = "RotaryTable";
  enum Input : uint8_t { kPositions, kFrequencies };
  static constexpr Port kInputs[] = {{"positions", kInt64}, {"frequencies"}};
  static constexpr Port kOutputs[] = {{"rotary"}};
  static constexpr auto kAttributes = kNoAttributes;

  explicit RotaryTable(const Attributes& /*attributes*/) {}

  static void compute(const Call& call) {
    const auto positions = call.vector<int64_t>(kPositions);
    const auto frequencies = call.vector(kFrequencies);
    const size_t half = frequencies.size();
    const Matrix<float> table = call.output_matrix(0, positions.size(), 2 * half);
    SessionExecutor(call.context()).for_each(positions.size(), [&](size_t token) {
      for (size_t i = 0; i < half; ++i) {
        // Rounded to fp32 before the cosine, as the models were trained.
        const float angle = static_cast<float>(positions[token]) * frequencies[i];
        sincosf(angle, &table[token][half + i], &table[token][i]);
      }
    });
  }
};

}  // namespace amx
