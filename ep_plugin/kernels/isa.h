// The list of back ends, and the one place where one is chosen.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"

namespace amx {

struct Isa {
  std::string_view name;
  const Backend* backend = nullptr;  // null if there is an obstacle
  std::string obstacle;
};

// Every back end, best first.
std::vector<Isa> list_isas();

// Throws if the name is unknown, or if this machine cannot run it.
Isa find_isa(std::string_view name);

struct Selection {
  Isa isa;
  std::string notice;  // if the CPU has a better back end, and the system forbids it
};

// The back end that ORT_AMX_ISA names, or else the best one.
Selection select_isa();

}  // namespace amx
