// Says what the provider took and left: in the log for people, and in a file for programs.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include "ops/ort.h"

namespace amx {

class Decisions {
 public:
  // The file gets JSON Lines. There is none if its path is empty.
  Decisions(const OrtLogger* logger, const std::filesystem::path& file);

  void took(Ort::ConstNode node, const std::string& reason) { decide(true, node, reason); }
  void left(Ort::ConstNode node, const std::string& reason) { decide(false, node, reason); }

  void inform(const std::string& message) const { log(ORT_LOGGING_LEVEL_INFO, message); }
  void warn(const std::string& message);
  void record_warning(const std::string& message);  // one that is in the log already

 private:
  void decide(bool taken, Ort::ConstNode node, const std::string& reason);
  void log(OrtLoggingLevel level, const std::string& message) const;
  void record(const std::string& fields);

  Ort::Logger logger_;
  std::ofstream file_;
};

}  // namespace amx
