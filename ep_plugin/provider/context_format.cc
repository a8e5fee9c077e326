#include "provider/context_format.h"

#include <array>
#include <cstring>
#include <initializer_list>

#include "kernels/error.h"

namespace amx {
namespace {

struct Header {
  static constexpr uint32_t kMagic = 0x43584d41;  // "AMXC"
  static constexpr uint32_t kVersion = 1;

  uint32_t magic = kMagic;
  uint32_t version = kVersion;
};

// Its bias follows it.
struct Record {
  uint64_t weights_offset;
  uint64_t weights_size;
  uint32_t biases;
  uint32_t activation;
  uint32_t has_residual;
  uint32_t kv_width;
  uint32_t reserved[8];
};
static_assert(sizeof(Record) == kCacheLine);

template <class T>
std::span<const std::byte> bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

// Fletcher's two sums of 32-bit words, folded into one number. It runs at the speed of memory.
uint64_t checksum(std::initializer_list<std::span<const std::byte>> parts) {
  uint64_t sum = 0;
  uint64_t sum_of_sums = 0;
  for (const std::span<const std::byte> part : parts) {
    for (size_t i = 0; i < part.size() / sizeof(uint32_t); ++i) {
      uint32_t word = 0;
      std::memcpy(&word, &part[i * sizeof word], sizeof word);
      sum += word;
      sum_of_sums += sum;
    }
  }
  return sum_of_sums + (sum << 32);
}

SharedBytes part_of(const SharedBytes& context, uint64_t offset, uint64_t size) {
  require(offset <= context.size && size <= context.size - offset,
          "it is cut short or damaged, or was saved with another model");
  return context.slice(offset, size);
}

template <class T>
T read(const SharedBytes& context, uint64_t offset) {
  T value;
  std::memcpy(&value, part_of(context, offset, sizeof value).data.get(), sizeof value);
  return value;
}

// A checksum shows that nothing changed by accident. This shows that a kernel stays in bounds.
bool is_consistent(const Record& record, const PackedGemm& gemm) {
  const PackedWeights weights(gemm.weights.span());
  const bool is_qkv = gemm.kv_width > 0;
  const bool splits = weights.outputs > 2 * gemm.kv_width && gemm.kv_width % kPanelColumns == 0 &&
                      weights.outputs % kPanelColumns == 0;
  return !weights.gated && (record.biases == 0 || record.biases == weights.outputs) &&
         record.activation <= static_cast<uint32_t>(Activation::kSilu) &&
         gemm.inputs.size() == (record.has_residual != 0 ? 2U : 1U) &&
         gemm.outputs.size() == (is_qkv ? 3U : 1U) &&
         (!is_qkv || (splits && record.activation == 0 && record.has_residual == 0));
}

}  // namespace

ContextWriter::ContextWriter(std::ostream& out) : out_(out) { append(bytes_of(Header{})); }

ContextEntry ContextWriter::add(const PackedGemm& gemm) {
  const auto [weights, is_new] = weights_offsets_.try_emplace(gemm.weights.data);
  if (is_new) weights->second = append(gemm.weights.span());
  const Record record{.weights_offset = weights->second,
                      .weights_size = gemm.weights.size,
                      .biases = static_cast<uint32_t>(gemm.bias.size()),
                      .activation = static_cast<uint32_t>(gemm.activation),
                      .has_residual = gemm.inputs.size() == 2,
                      .kv_width = static_cast<uint32_t>(gemm.kv_width),
                      .reserved = {}};
  const std::span<const std::byte> bias = std::as_bytes(std::span(gemm.bias));
  const uint64_t offset = append(bytes_of(record));
  append(bias);
  return {offset, checksum({bytes_of(record), bias, gemm.weights.span()})};
}

// Every part starts on a cache line.
uint64_t ContextWriter::append(std::span<const std::byte> bytes) {
  constexpr std::array<char, kCacheLine> kZeros{};
  const uint64_t offset = size_;
  size_ = round_up(offset + bytes.size(), kCacheLine);
  out_.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  out_.write(kZeros.data(), static_cast<std::streamsize>(size_ - offset - bytes.size()));
  return offset;
}

void check_context_header(const SharedBytes& context) {
  const auto header = read<Header>(context, 0);
  require(header.magic == Header::kMagic, "it is not a context of this provider, or is damaged");
  require(header.version == Header::kVersion, "it has format version ", header.version,
          ", and this library reads version ", Header::kVersion, ": upgrade onnxruntime-ep-amx");
}

void read_context(const SharedBytes& context, ContextEntry entry, PackedGemm& gemm) {
  const auto record = read<Record>(context, entry.offset);
  const SharedBytes bias =
      part_of(context, entry.offset + sizeof record, record.biases * sizeof(float));
  gemm.weights = part_of(context, record.weights_offset, record.weights_size);
  require(checksum({bytes_of(record), bias.span(), gemm.weights.span()}) == entry.checksum,
          "it does not match its checksum, so it is damaged or was saved with another model");

  gemm.bias.resize(record.biases);
  if (bias.size > 0) std::memcpy(gemm.bias.data(), bias.data.get(), bias.size);
  gemm.activation = static_cast<Activation>(record.activation);
  gemm.kv_width = record.kv_width;
  require(is_consistent(record, gemm), "its record does not fit the node, so one is damaged");
}

}  // namespace amx
