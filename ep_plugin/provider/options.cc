#include "provider/options.h"

#include <onnxruntime_session_options_config_keys.h>

#include "kernels/environment.h"

namespace amx {
namespace {

// ONNX Runtime files a provider's options among the session's, under this prefix.
constexpr std::string_view kPrefix = "ep.amxexecutionprovider.";

bool parse_flag(std::string_view name, std::string_view value) {
  if (value == "1" || value == "true" || value == "True") return true;
  require(value == "0" || value == "false" || value == "False", "the option ", name,
          " must be 0 or 1, not '", value, "'");
  return false;
}

}  // namespace

Options::Options(const OrtSessionOptions* session) : small_models(is_set("ORT_AMX_SMALL_MODELS")) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &entries));
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key == kOrtSessionOptionEpContextEnable) context.save = value == "1";
    if (key == kOrtSessionOptionEpContextEmbedMode) context.embed = value == "1";
    if (key == kOrtSessionOptionEpContextFilePath) context.model = value;
    if (!key.starts_with(kPrefix)) continue;

    const std::string name = key.substr(kPrefix.size());
    if (name == "isa") {
      isa = value;
    } else if (name == "small_models") {
      small_models = parse_flag(name, value);
    } else {
      require(name == "decisions_file", "there is no option '", name,
              "'; the options are isa, small_models and decisions_file");
      decisions_file = value;
    }
  }
}

}  // namespace amx
