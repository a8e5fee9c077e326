// Environment variables, where unset and empty mean the same.
#pragma once

#include <cstdlib>
#include <string_view>

namespace amx {

inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline bool is_set(const char* flag) { return environment(flag) == "1"; }

}  // namespace amx
