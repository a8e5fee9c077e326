#include "provider/activation.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <valarray>

#include "provider/graph.h"

namespace amx {
namespace {

// A value of the graph, at each of the probes.
using Samples = std::valarray<double>;

// GELU's tanh form takes nine nodes with its cube multiplied out.
constexpr size_t kMostNodes = 12;
// Relative to the input: room for constants typed to six digits. The two GELUs differ by 2e-4.
constexpr double kTolerance = 1e-5;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double relu(double x) { return std::max(x, 0.0); }
double silu(double x) { return x * sigmoid(x); }
double gelu(double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; }
double gelu_tanh(double x) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

struct Known {
  Activation activation;
  std::string_view name;
  double (*function)(double);
};

constexpr Known kKnown[] = {{Activation::kRelu, "ReLU", relu},
                            {Activation::kGelu, "GELU", gelu},
                            {Activation::kGeluTanh, "tanh GELU", gelu_tanh},
                            {Activation::kSilu, "SiLU", silu}};

// Both signs, from 2^-16 to 2^32 in quarters of an octave.
Samples make_probes() {
  Samples probes(2 * 4 * 48);
  for (size_t i = 0; i < probes.size(); i += 2) {
    probes[i] = std::exp2(static_cast<double>(i) / 8 - 16);
    probes[i + 1] = -probes[i];
  }
  return probes;
}

std::optional<Samples> evaluate(Ort::ConstNode node, const std::vector<Samples>& in) {
  const std::string kind = kind_of(node);
  if (in.size() == 2) {
    if (kind == "Add") return in[0] + in[1];
    if (kind == "Mul") return in[0] * in[1];
    if (kind == "Div") return in[0] / in[1];
    if (kind == "Pow") return std::pow(in[0], in[1]);
  } else if (in.size() == 1) {
    if (kind == "Erf") return in[0].apply([](double x) { return std::erf(x); });
    if (kind == "Tanh") return std::tanh(in[0]);
    if (kind == "Sigmoid") return in[0].apply(sigmoid);
    if (kind == "Relu") return in[0].apply(relu);
    if (kind == "Swish" && attribute(node, "alpha", 1.0F) == 1) return in[0].apply(silu);
    if (kind == "com.microsoft.Gelu") return in[0].apply(gelu);
    if (kind == "com.microsoft.FastGelu") return in[0].apply(gelu_tanh);
    if (kind == "Gelu") {
      const bool tanh = attribute<std::string>(node, "approximate", "none") == "tanh";
      return in[0].apply(tanh ? gelu_tanh : gelu);
    }
  }
  return std::nullopt;
}

// Runs elementwise nodes on the probes.
class Interpreter {
 public:
  explicit Interpreter(Ort::ConstValueInfo x) { values_[x.GetName()] = probes_; }

  // False if the node is of another kind, or reads more than scalars and the values so far.
  bool run(Ort::ConstNode node) {
    std::vector<Samples> inputs;
    for (const Ort::ConstValueInfo& input : node.GetInputs()) {
      std::optional<Samples> samples = look_up(input);
      if (!samples) return false;
      inputs.push_back(std::move(*samples));
    }
    std::optional<Samples> result = evaluate(node, inputs);
    if (result) values_[node.GetOutputs()[0].GetName()] = std::move(*result);
    return result.has_value();
  }

  bool agrees(Ort::ConstValueInfo value, double (*function)(double)) const {
    const Samples error = values_.at(value.GetName()) - probes_.apply(function);
    const std::valarray<bool> close = std::abs(error) <= kTolerance * std::abs(probes_);
    return close.min();
  }

 private:
  std::optional<Samples> look_up(Ort::ConstValueInfo value) const {
    if (value == nullptr) return std::nullopt;
    if (const auto found = values_.find(value.GetName()); found != values_.end()) {
      return found->second;
    }
    const std::optional<Constant> constant = as_constant(value);
    // A scalar of a higher rank could add dimensions to the result.
    if (!constant || constant->shape.size() > 1 || constant->data().size() != 1) {
      return std::nullopt;
    }
    return Samples(constant->data()[0], probes_.size());
  }

  const Samples probes_ = make_probes();
  std::map<std::string, Samples> values_;
};

}  // namespace

ActivationMatch match_activation(Ort::ConstValueInfo x) {
  Interpreter interpreter(x);
  std::vector<Ort::ConstNode> nodes;
  std::map<size_t, Ort::ConstNode> waiting;  // readers of the values so far, by id
  for (Ort::ConstValueInfo newest = x; !newest.IsGraphOutput() && nodes.size() < kMostNodes;) {
    for (const auto& use : newest.GetConsumers()) waiting[use.node.GetId()] = use.node;
    const auto next = std::ranges::find_if(waiting, [&](const auto& entry) {
      return !is_assigned(entry.second) && interpreter.run(entry.second);
    });
    if (next == waiting.end()) break;
    nodes.push_back(waiting.extract(next).mapped());
    newest = nodes.back().GetOutputs()[0];
    if (!waiting.empty()) continue;
    for (const Known& known : kKnown) {
      if (interpreter.agrees(newest, known.function)) return {known.activation, known.name, nodes};
    }
  }
  return {};
}

ActivationMatch match_biased_activation(Ort::ConstNode node) {
  const std::string kind = kind_of(node);
  const Activation activation = kind == "com.microsoft.BiasGelu"   ? Activation::kGelu
                                : kind == "com.microsoft.FastGelu" ? Activation::kGeluTanh
                                                                   : Activation::kNone;
  const auto* known = std::ranges::find(kKnown, activation, &Known::activation);
  if (known == std::end(kKnown) || node.GetInputs().size() != 2) return {};
  return {activation, known->name, {node}};
}

}  // namespace amx
