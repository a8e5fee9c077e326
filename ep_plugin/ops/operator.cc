#include "ops/operator.h"

#include <algorithm>
#include <cmath>

#include "ops/cache_api.h"

namespace amx {
namespace {

template <class Sizes>
std::string describe(const Sizes& shape) {
  std::string text;
  for (const size_t size : shape) {
    text += join(text.empty() ? "" : ", ", size == Call::kAny ? "any" : std::to_string(size));
  }
  return join("[", text, "]");
}

}  // namespace

size_t Attributes::count(const char* name) const {
  constexpr int64_t kMost = int64_t{1} << 30;  // The product of two cannot overflow.
  const auto value = get<int64_t>(name);
  require(value >= 1 && value <= kMost, "attribute ", name, " is ", value, ", outside 1 to ",
          kMost);
  return value;
}

float Attributes::magnitude(const char* name) const {
  const auto value = get<float>(name);
  require(std::isfinite(value) && value >= 0, "attribute ", name, " is ", value,
          ", and must be finite and not negative");
  return value;
}

Heads Attributes::heads() const {
  const Heads heads{count("heads"), count("kv_heads"), count("head_dim")};
  require(heads.queries % heads.keys == 0, "heads (", heads.queries,
          ") must be a multiple of kv_heads (", heads.keys, ")");
  return heads;
}

bool Attributes::flag(const char* name, bool otherwise) const {
  const int64_t value = find<int64_t>(name).value_or(otherwise);
  require(value == 0 || value == 1, "attribute ", name, " is ", value, ", and must be 0 or 1");
  return value == 1;
}

size_t Attributes::index_among(const char* name, const std::string& given,
                               std::span<const char* const> names) {
  const auto found = std::ranges::find(names, given);
  if (found != names.end()) return found - names.begin();
  std::string listed = names.front();
  for (size_t i = 1; i < names.size(); ++i)
    listed += join(i + 1 < names.size() ? ", " : " or ", names[i]);
  throw std::invalid_argument(join(name, " must be ", listed, ", not '", given, "'"));
}

Activation Attributes::activation() const {
  return choice<Activation>("activation", {"none", "relu", "gelu", "gelu_tanh", "silu", "tanh"})
      .value_or(Activation::kNone);
}

std::optional<float> Attributes::epsilon() const {
  return find<float>("epsilon") ? std::optional(magnitude("epsilon")) : std::nullopt;
}

std::shared_ptr<const SessionState> Attributes::session() const {
  return SessionState::of_node(info_);
}

std::shared_ptr<KvCache> Attributes::cache() const { return cache_of_node(info_); }

bool Attributes::session_flag(const char* key) const {
  const Ort::KeyValuePairs config = info_.GetConfigEntries();
  const char* value = config.GetValue(key);
  return value != nullptr && std::string_view(value) == "1";
}

const OrtValue* Call::value(size_t input) const {
  const size_t number = numbers_.empty() ? input : numbers_[input];
  const OrtValue* value = nullptr;
  if (number < input_count_) value = context_.GetInput(number);
  require(value != nullptr || inputs_[input].presence == kOptional, name(input), " is missing");
  return value;
}

Call::Tensor Call::tensor(size_t input, std::initializer_list<size_t> expected) const {
  const Ort::ConstValue given(value(input));
  if (given == nullptr) return {};
  const auto info = given.GetTensorTypeAndShapeInfo();
  require(info.GetElementType() == inputs_[input].type, name(input), " has the wrong type");
  const std::vector<int64_t> shape = info.GetShape();
  const auto fits = [](size_t size, size_t wanted) { return wanted == kAny || size == wanted; };
  if (!std::ranges::equal(shape, expected, fits)) {
    throw std::invalid_argument(join(name(input), " has the shape ", describe(shape),
                                     ", and must be ", describe(expected)));
  }
  Tensor tensor{given.GetTensorRawData()};
  std::ranges::copy(shape, tensor.shape.begin());
  return tensor;
}

PackedWeights Call::weights(size_t input, bool gated) const {
  const PackedWeights weights(std::as_bytes(vector<uint8_t>(input)));
  require(weights.gated == gated, inputs_[input].name, gated ? " must" : " must not",
          " be packed as gated");
  return weights;
}

Norm Call::norm(size_t gain, size_t size, std::optional<float> epsilon) const {
  require(epsilon || !has(gain), inputs_[gain].name, " needs the attribute epsilon");
  return {vector(gain, size).data(), epsilon.value_or(0)};
}

Matrix<const int64_t> Call::cell_rows(size_t input, size_t rows) const {
  const auto indices = matrix<int64_t>(input);
  for (const int64_t row : std::span(indices.data, indices.rows * indices.columns)) {
    require(row == -1 || static_cast<size_t>(row) < rows, inputs_[input].name, " holds ", row,
            ", and x has ", rows);
  }
  return indices;
}

std::span<const int64_t> Call::row_indices(size_t input, size_t rows) const {
  const std::span<const int64_t> indices = vector<int64_t>(input);
  static constexpr int64_t kNeverRead = 0;
  if (has(input) && indices.empty()) return {&kNeverRead, 0};
  for (const int64_t index : indices) {
    require(static_cast<size_t>(index) < rows, inputs_[input].name, " holds ", index,
            ", and there are ", rows, " rows");
  }
  return indices;
}

}  // namespace amx
