#include "kernels/tuning_file.h"

#include <algorithm>
#include <cctype>
#include <fstream>
#include <sstream>

#include "kernels/cpu.h"
#include "kernels/environment.h"
#include "kernels/error.h"

namespace amx {
namespace {

constexpr std::string_view kSignature = "onnxruntime-ep-amx tuning 1";
constexpr std::string_view kLastLine = "end";
constexpr size_t kMaxBlock = size_t{1} << 20;

std::string machine_line(std::string_view isa) {
  const CacheSizes caches = cache_sizes();
  return join(isa, " on ", cpu_name(), ", L1 ", caches.l1, ", L2 ", caches.l2);
}

std::string_view name_of(LoopOrder order) {
  return order == LoopOrder::kWeightsStay ? "weights" : "activations";
}

Tuning::value_type parse_entry(const std::string& line) {
  std::istringstream words(line);
  std::string format;
  std::string order;
  GemmKey key{};
  Blocking blocking;
  words >> format >> key.columns >> key.inputs >> key.rows;
  words >> blocking.rows >> blocking.columns >> blocking.depth >> order;
  if (order == name_of(LoopOrder::kWeightsStay)) blocking.order = LoopOrder::kWeightsStay;
  const auto [least, most] = std::minmax({blocking.rows, blocking.columns, blocking.depth});
  require(
      words && words.eof() && order == name_of(blocking.order) && least >= 1 && most <= kMaxBlock,
      "it is damaged");
  key.format = parse_weight_format(format);
  return {key, blocking};
}

Tuning parse(std::istream& file, std::string_view isa) {
  std::string line;
  require(std::getline(file, line) && line == kSignature, "it is damaged, or of another version");
  require(std::getline(file, line) && line == machine_line(isa), "it was made on another CPU");
  Tuning tuning;
  while (std::getline(file, line) && line != kLastLine) tuning.insert(parse_entry(line));
  require(line == kLastLine, "it is cut short");
  return tuning;
}

}  // namespace

std::filesystem::path tuning_path(std::string_view isa) {
  std::filesystem::path folder = environment("XDG_CACHE_HOME");
  if (folder.empty()) folder = join(environment("HOME"), "/.cache");
  std::string name = join(isa, " ", cpu_name());
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
  return folder / "onnxruntime-ep-amx" / (name + ".tuning");
}

LoadedTuning load_tuning(std::string_view isa) {
  const std::filesystem::path path = tuning_path(isa);
  std::ifstream file(path);
  if (!file) return {};
  try {
    return {parse(file, isa), {}};
  } catch (const std::invalid_argument& error) {
    return {{},
            join("ignoring the tuning file ", path.string(), ": ", error.what(),
                 ". Run `ort-amx tune` again.")};
  }
}

std::string format_tuning(std::string_view isa, const Tuning& tuning) {
  std::string text = join(kSignature, '\n', machine_line(isa), '\n');
  for (const auto& [key, blocking] : tuning) {
    text += join(name_of(key.format), ' ', key.columns, ' ', key.inputs, ' ', key.rows, ' ',
                 blocking.rows, ' ', blocking.columns, ' ', blocking.depth, ' ',
                 name_of(blocking.order), '\n');
  }
  return join(text, kLastLine, '\n');
}

}  // namespace amx
