#include "bindings/schemas.h"

#include <pybind11/stl.h>

#include <tuple>

#include "ops/domain.h"
#include "ops/operators.h"

namespace amx {
namespace {

// name, type, and whether it is optional
using Fields = std::vector<std::tuple<const char*, const char*, bool>>;

const char* name_of(ONNXTensorElementDataType type) {
  if (type == kAnyType) return "any";
  return type == kFloat ? "float" : type == kInt64 ? "int64" : type == kInt32 ? "int32" : "uint8";
}

const char* name_of(AttributeType type) {
  return std::array{"float", "int", "ints", "string"}.at(static_cast<size_t>(type));
}

Fields describe(const auto& declared) {
  Fields fields;
  for (const auto& field : declared)
    fields.emplace_back(field.name, name_of(field.type), field.presence == kOptional);
  return fields;
}

auto operator_schemas() {
  std::vector<std::tuple<const char*, Fields, Fields, Fields>> schemas;
  for_each_operator([&]<class Op> {
    schemas.emplace_back(Op::kName, describe(Op::kInputs), describe(Op::kOutputs),
                         describe(Op::kAttributes));
  });
  return schemas;
}

}  // namespace

void bind_schemas(pybind11::module_& module) {
  module.attr("DOMAIN") = kDomainName;
  module.attr("GRAPH_VERSION") = kGraphVersion;
  module.attr("LAYER_INPUTS") = describe(Layers::kLayerInputs);
  module.attr("MAX_RUN_TOKENS") = kMaxRunTokens;
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("TOKEN_BITS") = kTokenBits;
  module.def("operator_schemas", &operator_schemas);
}

}  // namespace amx
