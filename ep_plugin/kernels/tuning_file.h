// The blockings that `ort-amx tune` found, kept for each CPU and back end in the user's cache
// folder.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "kernels/blocking.h"

namespace amx {

struct LoadedTuning {
  Tuning tuning;
  std::string notice;  // why a file that exists was ignored
};

std::filesystem::path tuning_path(std::string_view isa);
LoadedTuning load_tuning(std::string_view isa);
std::string format_tuning(std::string_view isa, const Tuning& tuning);

}  // namespace amx
