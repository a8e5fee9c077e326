#include "provider/context_nodes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <limits>
#include <random>
#include <sstream>

#include "ops/domain.h"
#include "provider/context_format.h"
#include "provider/graph.h"

namespace amx {
namespace {

namespace fs = std::filesystem;

// `context` is the name of the file, or the bytes themselves.
Ort::Node make_node(const PackedGemm& gemm, const OrtNode* fused, ContextEntry entry, bool embed,
                    std::string_view context) {
  std::vector<Ort::OpAttr> attributes;
  const auto add_text = [&](const char* name, std::string_view text) {
    require(text.size() <= std::numeric_limits<int>::max(), gemm.name, " is too large to embed");
    attributes.emplace_back(name, text.data(), static_cast<int>(text.size()), ORT_OP_ATTR_STRING);
  };
  const int64_t embed_mode = embed ? 1 : 0;
  attributes.emplace_back("embed_mode", &embed_mode, 1, ORT_OP_ATTR_INT);
  add_text("source", kProviderName);
  add_text("ep_cache_context", context);
  add_text("notes", join(entry.offset, " ", entry.checksum));
  add_text("partition_name", gemm.name);
  return {"EPContext", "com.microsoft", Ort::ConstNode(fused).GetName(),
          gemm.inputs, gemm.outputs,    attributes};
}

// Beside the model that ONNX Runtime is about to write.
fs::path name_file(const ContextOptions& options, const fs::path& source) {
  if (!options.model.empty()) return fs::path(options.model).replace_extension() += "_amx.bin";
  require(!source.empty(), "a context needs ep.context_file_path, or else ep.context_embed_mode=1");
  return fs::path(source).replace_extension() += "_ctx_amx.bin";
}

// An older file is replaced and not overwritten, as sessions may have it mapped.
std::vector<ContextEntry> write_file(const std::vector<PackedGemm>& gemms, const fs::path& file) {
  const fs::path partial = fs::path(file) += join(".", std::random_device()(), ".partial");
  std::ofstream out(partial, std::ios::binary);
  ContextWriter writer(out);
  std::vector<ContextEntry> entries(gemms.size());
  std::ranges::transform(gemms, entries.begin(), [&](auto& gemm) { return writer.add(gemm); });
  out.close();
  if (!out || std::rename(partial.c_str(), file.c_str()) != 0) {
    const std::string cause = std::strerror(errno);
    std::remove(partial.c_str());
    throw std::runtime_error(join("cannot write ", file, ": ", cause));
  }
  return entries;
}

bool lies_in(const fs::path& folder, const fs::path& file) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

// A model may be a link, as in a hub's cache. Then its file may lie beside the link's target too.
fs::path find_file(const fs::path& model, const fs::path& name) {
  require(!model.empty(), "the model came as bytes, so ep.context_file_path must give its path");
  const fs::path folder = fs::weakly_canonical(fs::absolute(model).parent_path());
  fs::path file = fs::weakly_canonical(folder / name);
  const fs::path real_folder = fs::weakly_canonical(fs::absolute(model)).parent_path();
  require(name.is_relative() && (lies_in(folder, file) || lies_in(real_folder, file)),
          "it lies outside the model's folder");
  return file;
}

SharedBytes map_file(const fs::path& file) {
  const int descriptor = ::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  require(descriptor >= 0, std::strerror(errno));
  struct stat status{};
  const bool is_file = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const size_t size = is_file ? status.st_size : 0;
  void* start = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
  const int error = errno;
  close(descriptor);
  require(size > 0, is_file ? "it is empty" : "it is not a file");
  require(start != MAP_FAILED, std::strerror(error));
  return {{static_cast<std::byte*>(start), [size](void* mapped) { munmap(mapped, size); }}, size};
}

SharedBytes copy_of(const std::string& bytes) {
  return SharedBytes::make(bytes.size(), [&](std::span<std::byte> copy) {
    std::memcpy(copy.data(), bytes.data(), bytes.size());
  });
}

std::vector<std::string> name_floats(const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<std::string> names;
  for (const Ort::ConstValueInfo& value : values) {
    require(value != nullptr && !is_other_than_float(value),
            "its node has an input or an output that is not float32");
    names.push_back(value.GetName());
  }
  return names;
}

}  // namespace

bool is_our_context(Ort::ConstNode node) {
  return kind_of(node) == "com.microsoft.EPContext" &&
         attribute<std::string>(node, "source", "") == kProviderName;
}

std::vector<Ort::Node> save_context(const std::vector<PackedGemm>& gemms,
                                    std::span<const OrtNode* const> fused,
                                    const ContextOptions& options, const fs::path& source) {
  std::vector<Ort::Node> nodes;
  if (options.embed) {
    for (size_t i = 0; i < gemms.size(); ++i) {
      std::ostringstream context;
      const ContextEntry entry = ContextWriter(context).add(gemms[i]);
      nodes.push_back(make_node(gemms[i], fused[i], entry, true, context.view()));
    }
  } else {
    const fs::path file = name_file(options, source);
    const std::vector<ContextEntry> entries = write_file(gemms, file);
    for (size_t i = 0; i < gemms.size(); ++i) {
      nodes.push_back(make_node(gemms[i], fused[i], entries[i], false, file.filename().native()));
    }
  }
  return nodes;
}

PackedGemm ContextLoader::load(Ort::ConstNode node) {
  const bool embedded = attribute<int64_t>(node, "embed_mode", 1) != 0;
  const auto stored = attribute<std::string>(node, "ep_cache_context", "");
  try {
    const SharedBytes context = embedded ? copy_of(stored) : open(stored);
    check_context_header(context);
    ContextEntry entry;
    std::istringstream notes(attribute<std::string>(node, "notes", ""));
    require(!(notes >> entry.offset >> entry.checksum).fail(), "its node has damaged notes");
    PackedGemm gemm;
    gemm.name = attribute(node, "partition_name", describe(node));
    gemm.inputs = name_floats(node.GetInputs());
    gemm.outputs = name_floats(node.GetOutputs());
    read_context(context, entry, gemm);
    return gemm;
  } catch (const std::invalid_argument& cause) {
    const std::string which = embedded ? "in " + describe(node) : join("'", stored, "'");
    throw std::invalid_argument(join("cannot use the context ", which, ": ", cause.what()));
  }
}

SharedBytes ContextLoader::open(const fs::path& name) {
  SharedBytes& mapped = files_[name];
  if (!mapped.data) mapped = map_file(find_file(model_, name));
  return mapped;
}

}  // namespace amx
