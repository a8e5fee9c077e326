// The stored form of packed GEMMs: a header, then weights and records. docs/provider.md has it.
#pragma once

#include <cstdint>
#include <map>
#include <ostream>

#include "provider/packed_gemm.h"

namespace amx {

// A GEMM's node holds this, which ties it to one record of one context.
struct ContextEntry {
  uint64_t offset = 0;
  uint64_t checksum = 0;
};

class ContextWriter {
 public:
  explicit ContextWriter(std::ostream& out);

  // Weights that GEMMs share are written once.
  ContextEntry add(const PackedGemm& gemm);

 private:
  uint64_t append(std::span<const std::byte> bytes);

  std::ostream& out_;
  uint64_t size_ = 0;
  std::map<std::shared_ptr<const std::byte>, uint64_t> weights_offsets_;
};

// Throws, naming the cause, unless this is a context of a version that we read.
void check_context_header(const SharedBytes& context);

// Fills in all of `gemm` but its names. Throws, naming the cause, unless the record is whole and
// fits those names. The weights are a slice of the context.
void read_context(const SharedBytes& context, ContextEntry entry, PackedGemm& gemm);

}  // namespace amx
