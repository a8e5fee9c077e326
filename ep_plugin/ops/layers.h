#pragma once

#include <vector>

#include "ops/attention_layers.h"
#include "ops/specs.h"

namespace amx {

// ONNX Runtime takes no absent input among variadic ones. So `tensors` holds those that are there,
// and the attribute `operands` says where each of kLayerInputs lies, layer by layer, or -1.
class Layers {
 public:
  static constexpr const char* kName = "Layers";
  enum Input : uint8_t { kX, kPlan, kQueryRows, kFinalGain, kFinalBias, kTensors };
  static constexpr Port kInputs[] = {{"x"},
                                     {"plan", kInt32},
                                     {"query_rows", kInt64, kOptional},
                                     {"final_gain", kFloat, kOptional},
                                     {"final_bias", kFloat, kOptional},
                                     {"tensors", kAnyType, kVariadic}};
  static constexpr Port kOutputs[] = {{"y"}};
  static constexpr Attribute kAttributes[] = {{"operands", AttributeType::kInts},
                                              {"windows", AttributeType::kInts},
                                              kHeadsAttribute,
                                              kKvHeadsAttribute,
                                              kHeadDimAttribute,
                                              kScaleAttribute,
                                              kPaddingAttribute,
                                              kKeylessAttribute,
                                              {"activation", AttributeType::kString, kOptional},
                                              {"epsilon", AttributeType::kFloat, kOptional},
                                              {"layer_norm", AttributeType::kInt, kOptional},
                                              {"post_norm", AttributeType::kInt, kOptional}};

  enum LayerInput : uint8_t {
    kAttentionGain,
    kAttentionBias,
    kQkv,
    kQkvBias,
    kQueryGain,
    kKeyGain,
    kRotary,
    kBuckets,
    kBucketBias,
    kBucketKeys,
    kBucketQueries,
    kOutput,
    kOutputBias,
    kAttentionResultGain,
    kMlpGain,
    kMlpBias,
    kUp,
    kUpBias,
    kDown,
    kDownBias,
    kMlpResultGain
  };
  static constexpr Port kLayerInputs[] = {{"attention_gain", kFloat, kOptional},
                                          {"attention_bias", kFloat, kOptional},
                                          {"qkv", kPacked},
                                          {"qkv_bias", kFloat, kOptional},
                                          {"q_gain", kFloat, kOptional},
                                          {"k_gain", kFloat, kOptional},
                                          {"rotary", kFloat, kOptional},
                                          {"buckets", kInt64, kOptional},
                                          {"bucket_bias", kFloat, kOptional},
                                          {"bucket_keys", kFloat, kOptional},
                                          {"bucket_queries", kFloat, kOptional},
                                          {"output", kPacked},
                                          {"output_bias", kFloat, kOptional},
                                          {"attention_result_gain", kFloat, kOptional},
                                          {"mlp_gain", kFloat, kOptional},
                                          {"mlp_bias", kFloat, kOptional},
                                          {"up", kPacked},
                                          {"up_bias", kFloat, kOptional},
                                          {"down", kPacked},
                                          {"down_bias", kFloat, kOptional},
                                          {"mlp_result_gain", kFloat, kOptional}};

  explicit Layers(const Attributes& attributes)
      : session_(attributes.session()),
        attention_(attributes, read_windows(attributes)),
        operands_(attributes.get<std::vector<int64_t>>("operands")),
        activation_(attributes.activation()),
        epsilon_(attributes.epsilon()),
        layer_norm_(attributes.flag("layer_norm", false)),
        post_norm_(attributes.flag("post_norm", false)) {
    require(operands_.size() == attention_.count() * std::size(kLayerInputs),
            "attribute operands must have ", std::size(kLayerInputs),
            " entries for each of windows");
    for (int64_t& operand : operands_) {
      require(operand >= -1 && operand < INT32_MAX, "attribute operands holds ", operand);
      if (operand >= 0) operand += kTensors;
    }
  }

  void compute(const Call& call) const {
    const auto x = call.matrix(kX);
    const auto query_rows = call.row_indices(kQueryRows, x.rows);
    const PlanTensor plan = PlanTensor::read(call.vector<int32_t>(kPlan), x.rows);
    std::vector<LayerSpec> layers;
    layers.reserve(attention_.count());
    for (size_t i = 0; i < attention_.count(); ++i) {
      const Call layer =
          call.view(kLayerInputs, std::span(operands_).subspan(i * std::size(kLayerInputs)));
      const bool is_last = i + 1 == attention_.count();
      const AttentionSpec attention =
          attention_.spec(i, read_relative(layer, kBuckets, attention_.heads()), plan,
                          is_last ? query_rows : std::span<const int64_t>());
      layers.push_back(read_layer(layer, x, attention));
    }
    const Norm final_norm = read_norm(call, kFinalGain, x.columns);
    const auto out =
        call.output_matrix(0, call.has(kQueryRows) ? query_rows.size() : x.rows, x.columns);
    attention_.follow(plan, [&](const Plan& followed) {
      session_->run(LayersJob{x, layers, post_norm_, final_norm, followed, query_rows.data(), out},
                    call.context());
    });
  }

 private:
  static std::vector<size_t> read_windows(const Attributes& attributes) {
    const auto windows = attributes.get<std::vector<int64_t>>("windows");
    require(!windows.empty(), "attribute windows is empty");
    for (const int64_t window : windows)
      require(window >= 0 && window <= INT32_MAX, "attribute windows holds ", window);
    return {windows.begin(), windows.end()};
  }

  // Its bias follows its gain.
  Norm read_norm(const Call& call, size_t gain, size_t size) const {
    Norm norm = call.norm(gain, size, epsilon_);
    norm.centres = layer_norm_;
    norm.bias = call.vector(gain + 1, size).data();
    return norm;
  }

  LayerSpec read_layer(const Call& call, Matrix<const float> x,
                       const AttentionSpec& attention) const {
    const size_t width = x.columns;
    const LayerSpec layer{.attention_norm = read_norm(call, kAttentionGain, width),
                          .qkv = read_qkv(call, {kQkv, kQkvBias, kQueryGain, kKeyGain, kRotary},
                                          attention.heads, x.rows, epsilon_),
                          .attention = attention,
                          .output = read_linear(call, kOutput, kOutputBias),
                          .attention_result_norm = call.norm(kAttentionResultGain, width, epsilon_),
                          .mlp_norm = read_norm(call, kMlpGain, width),
                          .mlp = read_mlp(call, {kUp, kUpBias, kDown, kDownBias}, activation_),
                          .mlp_result_norm = call.norm(kMlpResultGain, width, epsilon_)};
    const auto require_size = [&](const char* what, size_t size, size_t wanted) {
      require(size == wanted, what, " ", size, " channels, and must have ", wanted);
    };
    require_size("the input of qkv has", layer.qkv.weights.inputs, width);
    require_size("the input of output has", layer.output.weights.inputs,
                 attention.heads.query_width());
    require_size("the result of output has", layer.output.weights.outputs, width);
    require_size("the input of up has", layer.mlp.up.weights.inputs, width);
    require_size("the result of down has", layer.mlp.down.weights.outputs, width);
    return layer;
  }

  std::shared_ptr<const SessionState> session_;
  AttentionLayers attention_;
  std::vector<int64_t> operands_;  // as numbers of the node's inputs
  Activation activation_;
  std::optional<float> epsilon_;
  bool layer_norm_;
  bool post_norm_;
};

}  // namespace amx
