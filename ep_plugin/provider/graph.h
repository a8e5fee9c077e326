// Questions about the graph that ONNX Runtime offers us.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/ort.h"

namespace amx {

// "Add" in the standard domain, and "com.microsoft.Gelu" in another.
std::string kind_of(Ort::ConstNode node);

std::string describe(Ort::ConstNode node);

// Whether a provider that comes before ours has it.
bool is_assigned(Ort::ConstNode node);

template <class T>
T attribute(Ort::ConstNode node, const char* name, T otherwise) {
  Ort::ConstOpAttr found;
  if (!node.GetAttributeByName(name, found).IsOK() || found == nullptr) return otherwise;
  T value{};
  if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
    Ort::ThrowOnError(found.GetValueArray(value));
  } else {
    Ort::ThrowOnError(found.GetValue(value));
  }
  return value;
}

// The node that reads `value`, if nothing else does.
std::optional<Ort::ConstNode> only_reader(Ort::ConstValueInfo value);

// With -1 for a free dimension; nothing if even the rank is unknown.
std::optional<std::vector<int64_t>> declared_shape(Ort::ConstValueInfo value);

// False too if the graph does not say what it is.
bool is_other_than_float(Ort::ConstValueInfo value);

// A float32 initializer that no input can override. Valid for as long as its graph.
struct Constant {
  Ort::ConstValueInfo value;
  std::vector<int64_t> shape;

  std::span<const float> data() const;
};

std::optional<Constant> as_constant(Ort::ConstValueInfo value);

}  // namespace amx
