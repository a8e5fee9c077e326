#pragma once

#include "ops/operator.h"

namespace amx {

class SumTokens {
 public:
  static constexpr const char* kName = "SumTokens";
  enum Input : uint8_t { kX, kRows, kWeights };
  static constexpr Port kInputs[] = {{"x"}, {"rows", kInt64}, {"weights"}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr auto kAttributes = kNoAttributes;

  explicit SumTokens(const Attributes& attributes) : session_(attributes.session()) {}

  void compute(const Call& call) const {
    const auto x = call.matrix(kX);
    const auto rows = call.cell_rows(kRows, x.rows);
    session_->run(SumTokensJob{.x = x,
                               .rows = rows,
                               .weights = call.matrix(kWeights, rows.rows, rows.columns),
                               .out = call.output_matrix(0, rows.rows, x.columns)},
                  call.context());
  }

 private:
  std::shared_ptr<const SessionState> session_;
};

}  // namespace amx
