// What an operator is written with. An operator is a class with
//
//   its schema: kName, the Ports kInputs and kOutputs, and kAttributes;
//   a constructor from Attributes;
//   void compute(const Call&) const;   which many threads may call at once
//
// It reports bad input by throwing. docs/operators.md is the specification.
#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "ops/ort.h"
#include "ops/session_state.h"

namespace amx {

class KvCache;

inline constexpr auto kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
inline constexpr auto kInt32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
inline constexpr auto kInt64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
inline constexpr auto kPacked = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
inline constexpr auto kAnyType = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;

enum Presence : uint8_t { kRequired, kOptional, kVariadic };

struct Port {
  const char* name;
  ONNXTensorElementDataType type = kFloat;
  Presence presence = kRequired;
};

enum class AttributeType : uint8_t { kFloat, kInt, kInts, kString };

struct Attribute {
  const char* name;
  AttributeType type;
  Presence presence = kRequired;
};

inline constexpr Attribute kHeadsAttribute{"heads", AttributeType::kInt};
inline constexpr Attribute kKvHeadsAttribute{"kv_heads", AttributeType::kInt};
inline constexpr Attribute kHeadDimAttribute{"head_dim", AttributeType::kInt};
inline constexpr std::array<Attribute, 0> kNoAttributes{};

class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  template <class T>
  std::optional<T> find(const char* name) const {
    try {
      if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
        return info_.GetAttributes<int64_t>(name);
      } else {
        return info_.GetAttribute<T>(name);
      }
    } catch (const Ort::Exception&) {
      return std::nullopt;
    }
  }

  template <class T>
  T get(const char* name) const {
    const std::optional<T> value = find<T>(name);
    if (!value)
      throw std::invalid_argument(join("attribute ", name, " is missing, or of another type"));
    return *value;
  }

  size_t count(const char* name) const;     // at least 1
  float magnitude(const char* name) const;  // finite, and not negative
  bool flag(const char* name, bool otherwise) const;
  // `names` are in the order of the enumeration.
  template <class Enum>
  std::optional<Enum> choice(const char* name, std::initializer_list<const char*> names) const {
    const std::optional<std::string> given = find<std::string>(name);
    if (!given) return std::nullopt;
    return static_cast<Enum>(index_among(name, *given, names));
  }
  Heads heads() const;
  Activation activation() const;  // none, if absent
  std::optional<float> epsilon() const;

  std::shared_ptr<const SessionState> session() const;
  std::shared_ptr<KvCache> cache() const;  // the session's, or null
  bool session_flag(const char* key) const;

 private:
  static size_t index_among(const char* name, const std::string& given,
                            std::span<const char* const> names);

  Ort::ConstKernelInfo info_;
};

// One run of one node. Every accessor checks the shape, and an absent optional input is empty.
class Call {
 public:
  static constexpr size_t kAny = ~size_t{0};

  Call(OrtKernelContext* context, std::span<const Port> inputs)
      : context_(context), input_count_(context_.GetInputCount()), inputs_(inputs) {}

  // The same run with other ports, each of which is the node's input of that number, or absent.
  Call view(std::span<const Port> inputs, std::span<const int64_t> numbers) const {
    Call view = *this;
    view.inputs_ = inputs;
    view.numbers_ = numbers;
    return view;
  }

  OrtKernelContext* context() const { return context_.GetOrtKernelContext(); }

  const char* name(size_t input) const { return inputs_[input].name; }
  bool has(size_t input) const { return value(input) != nullptr; }
  bool wants(size_t output) const { return output < context_.GetOutputCount(); }

  template <class T = float>
  Matrix<const T> matrix(size_t input, size_t rows = kAny, size_t columns = kAny) const {
    const auto [data, shape] = tensor(input, {rows, columns});
    return {static_cast<const T*>(data), shape[0], shape[1]};
  }

  template <class T = float>
  std::span<const T> vector(size_t input, size_t size = kAny) const {
    const auto [data, shape] = tensor(input, {size});
    return {static_cast<const T*>(data), shape[0]};
  }

  PackedWeights weights(size_t input, bool gated = false) const;

  // RMSNorm with this gain, if it is given.
  Norm norm(size_t gain, size_t size, std::optional<float> epsilon) const;

  // A batch's indices into `rows` rows, with -1 for padding.
  Matrix<const int64_t> cell_rows(size_t input, size_t rows) const;

  // Indices into `rows` rows. Their data is null only if the input is absent.
  std::span<const int64_t> row_indices(size_t input, size_t rows) const;

  template <class T = float>
  T* output(size_t index, std::initializer_list<size_t> shape) const {
    return context_.GetOutput(index, std::vector<int64_t>(shape.begin(), shape.end()))
        .GetTensorMutableData<T>();
  }

  Matrix<float> output_matrix(size_t index, size_t rows, size_t columns) const {
    return {output(index, {rows, columns}), rows, columns};
  }

 private:
  struct Tensor {
    const void* data = nullptr;
    std::array<size_t, 2> shape = {};
  };

  const OrtValue* value(size_t input) const;
  Tensor tensor(size_t input, std::initializer_list<size_t> expected) const;

  Ort::KernelContext context_;
  size_t input_count_;
  std::span<const Port> inputs_;
  std::span<const int64_t> numbers_;
};

}  // namespace amx
