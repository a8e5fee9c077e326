#include "provider/decisions.h"

#include "provider/graph.h"

namespace amx {
namespace {

std::string json_string(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string quoted = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ' || letter == '"' || letter == '\\') {
      quoted += join("\\u00", kHex[code / 16], kHex[code % 16]);
    } else {
      quoted += letter;
    }
  }
  return quoted + '"';
}

}  // namespace

Decisions::Decisions(const OrtLogger* logger, const std::filesystem::path& file) : logger_(logger) {
  if (file.empty()) return;
  file_.open(file);
  require(file_.is_open(), "cannot write the decisions_file ", file);
}

void Decisions::warn(const std::string& message) {
  log(ORT_LOGGING_LEVEL_WARNING, message);
  record_warning(message);
}

void Decisions::record_warning(const std::string& message) {
  record(join(R"("warning": )", json_string(message)));
}

void Decisions::decide(bool taken, Ort::ConstNode node, const std::string& reason) {
  inform(join(taken ? "took " : "left ", describe(node), ": ", reason));
  record(join(R"("node": )", json_string(node.GetName()), R"(, "operator": )",
              json_string(node.GetOperatorType()), R"(, "taken": )", taken ? "true" : "false",
              R"(, "reason": )", json_string(reason)));
}

void Decisions::log(OrtLoggingLevel level, const std::string& message) const {
  ORT_CXX_LOG(logger_, level, join("onnxruntime-ep-amx: ", message).c_str());
}

void Decisions::record(const std::string& fields) {
  if (!file_.is_open()) return;
  file_ << '{' << fields << "}\n" << std::flush;
  if (!file_) {
    file_.close();
    log(ORT_LOGGING_LEVEL_WARNING, "a write failed, so the decisions_file is incomplete");
  }
}

}  // namespace amx
