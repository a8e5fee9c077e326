#pragma once

#include <vector>

#include "ops/attention_layers.h"
#include "ops/recurrent_layers.h"
#include "ops/specs.h"

namespace amx {

// ONNX Runtime takes no absent input among variadic ones. So `tensors` holds those that are there,
// and the attribute `operands` says where each of kLayerInputs lies, layer by layer, or -1. The
// mixer of a layer with a `projection` is the node's `recurrence`, and that of any other attention.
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
                                              {"post_norm", AttributeType::kInt, kOptional},
                                              {"recurrence", AttributeType::kString, kOptional},
                                              {"kernel_size", AttributeType::kInt, kOptional},
                                              {"channels", AttributeType::kInt, kOptional},
                                              {"key_heads", AttributeType::kInt, kOptional},
                                              {"value_heads", AttributeType::kInt, kOptional},
                                              {"key_dim", AttributeType::kInt, kOptional},
                                              {"value_dim", AttributeType::kInt, kOptional}};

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
    kGate,
    kGateBias,
    kProjection,
    kTaps,
    kRates,
    kStepBias,
    kHeadGain,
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
                                          {"qkv", kPacked, kOptional},
                                          {"qkv_bias", kFloat, kOptional},
                                          {"q_gain", kFloat, kOptional},
                                          {"k_gain", kFloat, kOptional},
                                          {"rotary", kFloat, kOptional},
                                          {"buckets", kInt64, kOptional},
                                          {"bucket_bias", kFloat, kOptional},
                                          {"bucket_keys", kFloat, kOptional},
                                          {"bucket_queries", kFloat, kOptional},
                                          {"gate", kPacked, kOptional},
                                          {"gate_bias", kFloat, kOptional},
                                          {"projection", kPacked, kOptional},
                                          {"taps", kFloat, kOptional},
                                          {"rates", kFloat, kOptional},
                                          {"step_bias", kFloat, kOptional},
                                          {"head_gain", kFloat, kOptional},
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
        operands_(read_operands(attributes)),
        attention_(attributes, read_windows(attributes)),
        activation_(attributes.activation()),
        epsilon_(attributes.epsilon()),
        layer_norm_(attributes.flag("layer_norm", false)),
        post_norm_(attributes.flag("post_norm", false)) {
    if (attention_.count() == count()) return;
    const auto kind =
        attributes.choice<Recurrence>("recurrence", {"ShortConvolution", "GatedDeltaRule"});
    if (!kind) throw std::invalid_argument("a projection needs the attribute recurrence");
    recurrent_.emplace(attributes, *kind, count() - attention_.count());
  }

  void compute(const Call& call) const {
    const auto x = call.matrix(kX);
    const auto query_rows = call.row_indices(kQueryRows, x.rows);
    const PlanTensor plan = PlanTensor::read(call.vector<int32_t>(kPlan), x.rows);
    std::vector<LayerSpec> layers;
    layers.reserve(count());
    for (size_t i = 0, attending = 0; i < count(); ++i) {
      const Call layer =
          call.view(kLayerInputs, std::span(operands_).subspan(i * std::size(kLayerInputs)));
      if (recurrent_ && is_recurrent(i)) {
        const RecurrenceSpec recurrence = recurrent_->spec(i - attending, layer, kTaps, plan);
        layers.push_back(
            read_layer(layer, x, read_mixer(layer, x, recurrence), recurrence.shape.outputs()));
        continue;
      }
      const AttentionSpec attention =
          attention_.spec(attending++, read_relative(layer, kBuckets, attention_.heads()), plan,
                          i + 1 == count() ? query_rows : std::span<const int64_t>());
      layers.push_back(
          read_layer(layer, x, read_mixer(layer, x, attention), attention.heads.query_width()));
    }
    const Norm final_norm = read_norm(call, kFinalGain, x.columns);
    const auto out =
        call.output_matrix(0, call.has(kQueryRows) ? query_rows.size() : x.rows, x.columns);
    const auto run = [&](const Plan& followed) {
      session_->run(LayersJob{x, layers, post_norm_, final_norm, followed, query_rows.data(), out},
                    call.context());
    };
    attention_.follow(plan, [&](const PlanTensor& followed) {
      recurrent_ ? recurrent_->follow(followed, run) : run(followed);
    });
  }

 private:
  size_t count() const { return operands_.size() / std::size(kLayerInputs); }
  bool is_recurrent(size_t layer) const {
    return operands_[layer * std::size(kLayerInputs) + kProjection] >= 0;
  }

  static std::vector<int64_t> read_operands(const Attributes& attributes) {
    auto operands = attributes.get<std::vector<int64_t>>("operands");
    for (int64_t& operand : operands) {
      require(operand >= -1 && operand < INT32_MAX, "attribute operands holds ", operand);
      if (operand >= 0) operand += kTensors;
    }
    return operands;
  }

  // Of the layers that attend.
  std::vector<size_t> read_windows(const Attributes& attributes) const {
    const auto given = attributes.get<std::vector<int64_t>>("windows");
    require(!given.empty(), "attribute windows is empty");
    require(operands_.size() == given.size() * std::size(kLayerInputs),
            "attribute operands must have ", std::size(kLayerInputs),
            " entries for each of windows");
    std::vector<size_t> windows;
    for (size_t i = 0; i < given.size(); ++i) {
      require(given[i] >= 0 && given[i] <= INT32_MAX, "attribute windows holds ", given[i]);
      if (!is_recurrent(i)) windows.push_back(given[i]);
    }
    return windows;
  }

  static void require_size(const char* what, size_t size, size_t wanted) {
    require(size == wanted, what, " ", size, " channels, and must have ", wanted);
  }

  // Its bias follows its gain.
  Norm read_norm(const Call& call, size_t gain, size_t size) const {
    Norm norm = call.norm(gain, size, epsilon_);
    norm.centres = layer_norm_;
    norm.bias = call.vector(gain + 1, size).data();
    return norm;
  }

  AttentionMixer read_mixer(const Call& call, Matrix<const float> x,
                            const AttentionSpec& attention) const {
    require(call.has(kQkv), "qkv is missing");
    AttentionMixer mixer{read_qkv(call, {kQkv, kQkvBias, kQueryGain, kKeyGain, kRotary},
                                  attention.heads, x.rows, epsilon_),
                         attention};
    require_size("the input of qkv has", mixer.qkv.weights.inputs, x.columns);
    if (!call.has(kGate)) return mixer;
    const PackedWeights& gate = mixer.gate.emplace(read_linear(call, kGate, kGateBias)).weights;
    require_size("the input of gate has", gate.inputs, x.columns);
    require_size("the result of gate has", gate.outputs, attention.heads.query_width());
    return mixer;
  }

  static RecurrentMixer read_mixer(const Call& call, Matrix<const float> x,
                                   const RecurrenceSpec& recurrence) {
    require(call.has(kProjection), "projection is missing");
    const PackedWeights projection = call.weights(kProjection);
    require_size("the input of projection has", projection.inputs, x.columns);
    require_size("the result of projection has", projection.outputs, recurrence.shape.projected());
    return {{projection}, recurrence};
  }

  // The mixer's result has `mixed` channels.
  LayerSpec read_layer(const Call& call, Matrix<const float> x,
                       const decltype(LayerSpec::mixer)& mixer, size_t mixed) const {
    const size_t width = x.columns;
    const LayerSpec layer{.attention_norm = read_norm(call, kAttentionGain, width),
                          .mixer = mixer,
                          .output = read_linear(call, kOutput, kOutputBias),
                          .attention_result_norm = call.norm(kAttentionResultGain, width, epsilon_),
                          .mlp_norm = read_norm(call, kMlpGain, width),
                          .mlp = read_mlp(call, {kUp, kUpBias, kDown, kDownBias}, activation_),
                          .mlp_result_norm = call.norm(kMlpResultGain, width, epsilon_)};
    require_size("the input of output has", layer.output.weights.inputs, mixed);
    require_size("the result of output has", layer.output.weights.outputs, width);
    require_size("the input of up has", layer.mlp.up.weights.inputs, width);
    require_size("the result of down has", layer.mlp.down.weights.outputs, width);
    return layer;
  }

  std::shared_ptr<const SessionState> session_;
  std::vector<int64_t> operands_;  // as numbers of the node's inputs
  AttentionLayers attention_;
  std::optional<RecurrentLayers> recurrent_;
  Activation activation_;
  std::optional<float> epsilon_;
  bool layer_norm_;
  bool post_norm_;
};

}  // namespace amx
