// The table of back ends, and the one place where one is chosen.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "kernels/backend.h"

namespace amx {

struct Isa {
  std::string_view name;
  std::string_view features;  // that the CPU must have, as cpu.h names them
  // The types that it multiplies in.
  std::string_view bf16_weights_as;
  std::string_view int8_weights_as;
  std::string_view attention_as;
  // It runs this instruction set's code: call it only if there is no obstacle.
  const Backend* (*backend)();

  bool needs(std::string_view feature) const {
    return features.find(feature) != std::string_view::npos;
  }
  bool uses_tiles() const { return needs("amx_tile"); }

  // Why it cannot run here, or nothing. For tiles, this asks the kernel for its permission.
  std::string obstacle() const;
};

// Every back end, best first.
std::span<const Isa> list_isas();

// Throws if the name is unknown, or if this machine cannot run it. `asker` is for the message.
const Isa& find_isa(std::string_view name, std::string_view asker = "ORT_AMX_ISA");

struct Selection {
  const Isa& isa;
  std::string notice;  // if the CPU has a better back end, and the system forbids it
};

// The back end that ORT_AMX_ISA names, or else the best one.
Selection select_isa();

}  // namespace amx
