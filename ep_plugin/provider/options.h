// The provider's options, and the session's that concern it. docs/provider.md lists them.
#pragma once

#include <filesystem>
#include <string>

#include "ops/ort.h"

namespace amx {

struct ContextOptions {
  bool save = false;
  bool embed = false;
  std::filesystem::path model;  // the model with EPContext nodes; empty if the session names none
};

struct Options {
  // Throws if an option of the provider is unknown, or has a value that it cannot take.
  explicit Options(const OrtSessionOptions* session);

  std::string isa;  // if empty, the one that ORT_AMX_ISA names, or else the best
  bool small_models;
  std::filesystem::path decisions_file;
  ContextOptions context;
};

}  // namespace amx
