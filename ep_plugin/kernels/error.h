// Bad input is reported by an exception whose message names the cause.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace amx {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) [[unlikely]] {
    throw std::invalid_argument(join(message...));
  }
}

}  // namespace amx
