#include "provider/product.h"

#include <utility>

#include "kernels/packed_weights.h"

namespace amx {
namespace {

// With fewer inputs or outputs, narrowing the operands and widening the sums cost more than the
// faster multiplies save. The limit also keeps a classifier's head exact.
constexpr size_t kLeastWidth = 256;

ProductWeights match_weights(Ort::ConstNode node) {
  const Ort::ConstValueInfo input = node.GetInputs()[1];
  require(!input.IsOptionalGraphInput(), "an input can override its weights");
  require(input.IsConstantInitializer(), "it has no constant weights");
  const std::optional<Constant> matrix = as_constant(input);
  if (!matrix || matrix->shape.size() != 2) {
    throw std::invalid_argument("its weights are not a float32 matrix");
  }
  const ProductWeights weights{*matrix, attribute<int64_t>(node, "transB", 0) != 0,
                               attribute(node, "alpha", 1.0F)};
  require(weights.inputs() >= kLeastWidth && weights.outputs() >= kLeastWidth, "it has under ",
          kLeastWidth, " inputs or outputs, too few to gain, so it stays exact");
  require(weights.inputs() <= kMaxInputs && weights.outputs() <= kMaxOutputs, "it has over ",
          kMaxInputs, " inputs or ", kMaxOutputs, " outputs");
  return weights;
}

// The CPU provider reads such an input in place, where we would need the Transpose to run.
bool has_transposed_input(Ort::ConstNode node) {
  if (attribute<int64_t>(node, "transA", 0) != 0) return true;
  const Ort::ConstValueInfo x = node.GetInputs()[0];
  const OrtNode* source = nullptr;
  // It fails for a graph's input, which has no source.
  const Ort::Status ignored(Ort::GetApi().ValueInfo_GetValueProducer(x, &source, nullptr));
  if (source == nullptr || kind_of(Ort::ConstNode(source)) != "Transpose") return false;
  const auto order = attribute(Ort::ConstNode(source), "perm", std::vector<int64_t>{});
  return order.empty() || std::cmp_not_equal(order.back(), order.size() - 1);
}

// One bias for each output, or none if `value` is anything else, or could add dimensions.
std::vector<float> as_bias(Ort::ConstValueInfo value, size_t outputs, size_t rank, float scale) {
  const std::optional<Constant> constant = as_constant(value);
  if (!constant || constant->shape.size() > rank) return {};
  const std::span<const float> data = constant->data();
  const bool is_row = data.size() == outputs && std::cmp_equal(constant->shape.back(), outputs);
  if (!is_row && data.size() != 1) return {};
  std::vector<float> bias(outputs);
  for (size_t n = 0; n < outputs; ++n) bias[n] = scale * data[is_row ? n : 0];
  return bias;
}

void match_bias(Product& product) {
  const Ort::ConstNode node = product.nodes.front();
  const size_t outputs = product.weights.outputs();
  if (const auto inputs = node.GetInputs(); inputs.size() == 3 && inputs[2] != nullptr) {
    product.bias = as_bias(inputs[2], outputs, 2, attribute(node, "beta", 1.0F));
    require(!product.bias.empty(), "what it adds is not a constant bias");
    return;
  }
  const std::optional<Ort::ConstNode> add = only_reader(product.result());
  if (!add || kind_of(*add) != "Add") return;
  for (const Ort::ConstValueInfo& term : add->GetInputs()) {
    if (product.bias.empty()) product.bias = as_bias(term, outputs, 1, 1);
  }
  if (!product.bias.empty()) product.nodes.push_back(*add);
}

}  // namespace

bool is_product(Ort::ConstNode node) {
  const std::string kind = kind_of(node);
  return kind == "MatMul" || kind == "Gemm";
}

Product match_product(Ort::ConstNode node) {
  Product product{{node}, match_weights(node), {}, {}};
  require(!node.GetInputs()[0].IsConstantInitializer(), "its input is a constant too");
  require(!has_transposed_input(node),
          "its input is transposed, which is free on the CPU provider");
  match_bias(product);
  product.activation = match_activation(product.result());
  const std::vector<Ort::ConstNode>& more = product.activation.nodes;
  product.nodes.insert(product.nodes.end(), more.begin(), more.end());
  const Ort::ConstValueInfo result = product.result();
  require(result.IsGraphOutput() || !result.GetConsumers().empty(), "nothing reads its result");
  return product;
}

std::string describe(const Product& product) {
  const std::string_view activation = product.activation.name;
  return join("constant weights", product.bias.empty() ? "" : ", bias",
              activation.empty() ? "" : ", ", activation);
}

}  // namespace amx
