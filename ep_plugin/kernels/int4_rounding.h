// Chooses the codes and groups that stand for a row of weights in int4.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/packed_weights.h"

namespace amx {

// `row` is a whole number of groups. Fills a code for each weight and each of the groups, and
// returns the row's scale.
float round_to_int4(std::span<const float> row, std::span<uint8_t> codes,
                    std::span<Int4Group> groups);

}  // namespace amx
