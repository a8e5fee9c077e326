// Offers the provider on the CPU, and makes one for each session.
#pragma once

#include "ops/ort.h"

namespace amx {

struct Factory : OrtEpFactory {
  Factory();
};

}  // namespace amx
