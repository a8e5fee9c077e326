#include "provider/graph.h"

namespace amx {
namespace {

std::optional<Ort::ConstTypeInfo> declared_type(Ort::ConstValueInfo value) {
  const OrtTypeInfo* type = nullptr;
  const Ort::Status ignored(Ort::GetApi().GetValueInfoTypeInfo(value, &type));
  return type != nullptr ? std::optional(Ort::ConstTypeInfo(type)) : std::nullopt;
}

}  // namespace

std::string kind_of(Ort::ConstNode node) {
  const std::string domain = node.GetDomain();
  return domain.empty() ? node.GetOperatorType() : join(domain, ".", node.GetOperatorType());
}

std::string describe(Ort::ConstNode node) { return join(kind_of(node), " '", node.GetName(), "'"); }

bool is_assigned(Ort::ConstNode node) {
  const char* provider = nullptr;
  Ort::ThrowOnError(Ort::GetApi().Node_GetEpName(node, &provider));
  return provider != nullptr && *provider != '\0';
}

std::optional<Ort::ConstNode> only_reader(Ort::ConstValueInfo value) {
  const auto uses = value.GetConsumers();
  if (value.IsGraphOutput() || uses.size() != 1 || is_assigned(uses[0].node)) return std::nullopt;
  return uses[0].node;
}

std::optional<std::vector<int64_t>> declared_shape(Ort::ConstValueInfo value) {
  const auto type = declared_type(value);
  if (!type || type->GetONNXType() != ONNX_TYPE_TENSOR) return std::nullopt;
  const auto tensor = type->GetTensorTypeAndShapeInfo();
  return tensor.HasShape() ? std::optional(tensor.GetShape()) : std::nullopt;
}

bool is_other_than_float(Ort::ConstValueInfo value) {
  const auto type = declared_type(value);
  if (!type) return false;
  return type->GetONNXType() != ONNX_TYPE_TENSOR ||
         type->GetTensorTypeAndShapeInfo().GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

std::span<const float> Constant::data() const {
  Ort::ConstValue tensor;
  Ort::ThrowOnError(value.GetInitializer(tensor));
  return {tensor.GetTensorData<float>(), tensor.GetTensorTypeAndShapeInfo().GetElementCount()};
}

std::optional<Constant> as_constant(Ort::ConstValueInfo value) {
  if (value == nullptr || !value.IsConstantInitializer()) return std::nullopt;
  // The tensor's own shape, since the graph may declare a vaguer one. No page of it is read yet.
  Ort::ConstValue tensor;
  Ort::ThrowOnError(value.GetInitializer(tensor));
  if (tensor == nullptr || !tensor.IsTensor()) return std::nullopt;
  const auto info = tensor.GetTensorTypeAndShapeInfo();
  if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) return std::nullopt;
  return Constant{value, info.GetShape()};
}

}  // namespace amx
