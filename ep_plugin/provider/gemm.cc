#include "provider/gemm.h"

#include <algorithm>
#include <utility>

#include "kernels/packed_weights.h"

namespace amx {
namespace {

// With fewer inputs or outputs, narrowing the operands and widening the sums cost more than the
// faster multiplies save. The limit also keeps a classifier's head exact.
constexpr size_t kLeastWidth = 256;

GemmWeights match_weights(Ort::ConstNode node) {
  const Ort::ConstValueInfo input = node.GetInputs()[1];
  require(!input.IsOptionalGraphInput(), "an input can override its weights");
  require(input.IsConstantInitializer(), "it has no constant weights");
  const std::optional<Constant> matrix = as_constant(input);
  if (!matrix || matrix->shape.size() != 2) {
    throw std::invalid_argument("its weights are not a float32 matrix");
  }
  const GemmWeights weights{*matrix, attribute<int64_t>(node, "transB", 0) != 0,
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

void match_bias(GemmMatch& gemm) {
  const Ort::ConstNode node = gemm.nodes.front();
  const size_t outputs = gemm.weights.outputs();
  if (const auto inputs = node.GetInputs(); inputs.size() == 3 && inputs[2] != nullptr) {
    gemm.bias = as_bias(inputs[2], outputs, 2, attribute(node, "beta", 1.0F));
    require(!gemm.bias.empty(), "what it adds is not a constant bias");
    return;
  }
  const std::optional<Ort::ConstNode> add = only_reader(gemm.result());
  if (!add || kind_of(*add) != "Add") return;
  for (const Ort::ConstValueInfo& term : add->GetInputs()) {
    if (gemm.bias.empty()) gemm.bias = as_bias(term, outputs, 1, 1);
  }
  if (!gemm.bias.empty()) gemm.nodes.push_back(*add);
}

void match_epilogue(GemmMatch& gemm) {
  match_bias(gemm);
  const std::optional<Ort::ConstNode> next = only_reader(gemm.result());
  if (next && gemm.bias.empty()) {
    ActivationMatch biased = match_biased_activation(*next);
    if (!biased.nodes.empty())
      gemm.bias = as_bias(next->GetInputs()[1], gemm.weights.outputs(), 1, 1);
    if (!gemm.bias.empty()) gemm.activation = std::move(biased);
  }
  if (gemm.activation.nodes.empty()) gemm.activation = match_activation(gemm.result());
  const std::vector<Ort::ConstNode>& more = gemm.activation.nodes;
  gemm.nodes.insert(gemm.nodes.end(), more.begin(), more.end());
}

GemmMatch match_gemm(Ort::ConstNode node) {
  GemmMatch gemm{{node}, match_weights(node), {}, {}};
  require(!gemm.x().IsConstantInitializer(), "its input is a constant too");
  require(!has_transposed_input(node),
          "its input is transposed, which is free on the CPU provider");
  match_epilogue(gemm);
  const Ort::ConstValueInfo result = gemm.result();
  require(result.IsGraphOutput() || !result.GetConsumers().empty(), "nothing reads its result");
  return gemm;
}

// A term that is known to be broadcast is no residual. Free dimensions are checked in each run.
bool may_have_same_shape(Ort::ConstValueInfo result, Ort::ConstValueInfo term, size_t width) {
  const auto ours = declared_shape(result);
  const auto theirs = declared_shape(term);
  const auto may_agree = [](int64_t a, int64_t b) { return a == b || (a != 1 && b != 1); };
  return ours && theirs && !theirs->empty() && std::cmp_equal(theirs->back(), width) &&
         std::ranges::equal(*ours, *theirs, may_agree);
}

void match_residual(GemmMatch& gemm, const std::set<size_t>& decided) {
  const Ort::ConstValueInfo result = gemm.result();
  const std::optional<Ort::ConstNode> add = only_reader(result);
  // If both terms come from GEMMs, the first has taken it.
  if (!add || kind_of(*add) != "Add" || decided.contains(add->GetId())) return;
  const std::vector<Ort::ConstValueInfo> terms = add->GetInputs();
  const Ort::ConstValueInfo term = terms[terms[0].GetName() == result.GetName() ? 1 : 0];
  const Ort::ConstValueInfo sum = add->GetOutputs()[0];
  if (term.IsConstantInitializer() || (!sum.IsGraphOutput() && sum.GetConsumers().empty())) return;
  if (!may_have_same_shape(result, term, gemm.weights.outputs())) return;
  gemm.residual = term;
  gemm.nodes.push_back(*add);
}

// Three GEMMs of `x` without activations, of which two are equally wide; or else nothing. Together
// they convert `x` once, and wake the threads a third as often.
GemmGroup match_qkv(Ort::ConstValueInfo x, size_t inputs, const std::set<size_t>& decided) {
  GemmGroup group;
  for (const auto& [node, index] : x.GetConsumers()) {
    if (index != 0 || !is_gemm(node) || is_assigned(node) || decided.contains(node.GetId()))
      continue;
    try {
      GemmMatch gemm = match_gemm(node);
      if (gemm.activation.nodes.empty() && gemm.weights.inputs() == inputs &&
          gemm.weights.outputs() % kPanelColumns == 0) {
        group.push_back(std::move(gemm));
      }
    } catch (const std::invalid_argument&) {
      continue;  // Its own turn gives the reason.
    }
    if (group.size() > 3) return {};
  }
  if (group.size() != 3) return {};
  std::ranges::sort(group, {}, [](const GemmMatch& gemm) { return gemm.nodes.front().GetId(); });
  for (int turn = 0; turn < 3; ++turn) {
    if (group[1].weights.outputs() == group[2].weights.outputs()) return group;
    std::ranges::rotate(group, group.begin() + 1);
  }
  return {};
}

}  // namespace

bool is_gemm(Ort::ConstNode node) {
  const std::string kind = kind_of(node);
  return kind == "MatMul" || kind == "Gemm";
}

GemmGroup match_group(Ort::ConstNode node, const std::set<size_t>& decided) {
  GemmMatch gemm = match_gemm(node);
  GemmGroup qkv = match_qkv(gemm.x(), gemm.weights.inputs(), decided);
  const auto is_this = [&](const GemmMatch& one) { return one.nodes[0].GetId() == node.GetId(); };
  if (std::ranges::any_of(qkv, is_this)) return qkv;
  match_residual(gemm, decided);
  return {gemm};
}

std::string describe(const GemmMatch& gemm) {
  const std::string_view activation = gemm.activation.name;
  return join("constant weights", gemm.bias.empty() ? "" : ", bias", activation.empty() ? "" : ", ",
              activation, gemm.residual == nullptr ? "" : ", residual");
}

}  // namespace amx
