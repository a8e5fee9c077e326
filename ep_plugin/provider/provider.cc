#include "provider/provider.h"

#include <malloc.h>

#include <memory>
#include <utility>
#include <vector>

#include "kernels/cpu.h"
#include "ops/domain.h"
#include "provider/context_nodes.h"
#include "provider/gemm_kernel.h"

namespace amx {
namespace {

// Stock GEMMs read weights that stay in L3 faster than we convert them, unless the rows are
// many. This many fill 32 MB in fp32.
constexpr size_t kLeastWeights = 8'000'000;

size_t count_weights(Ort::ConstGraph graph) {
  size_t count = 0;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    // The attention of ONNX Runtime's optimizer holds those of Q, K and V, which fill L3 as well.
    if (!is_gemm(node) && kind_of(node) != "com.microsoft.Attention") continue;
    if (const auto weights = as_constant(node.GetInputs()[1])) count += weights->data().size();
  }
  return count;
}

std::shared_ptr<const SessionState> settle_state(const std::string& isa, const OrtLogger* logger) {
  const Selection selection =
      isa.empty() ? select_isa() : Selection{find_isa(isa, "the option isa"), {}};
  return std::make_shared<const SessionState>(selection, Ort::Logger(logger));
}

void fuse(const std::vector<Ort::ConstNode>& group, bool drop_constants,
          OrtEpGraphSupportInfo* claims) {
  const std::vector<const OrtNode*> nodes(group.begin(), group.end());
  const OrtNodeFusionOptions options{ORT_API_VERSION, drop_constants};
  Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(),
                                                                      nodes.size(), &options));
}

// States are created once the graph has freed the original weights. Those leave holes all over the
// heap, which glibc keeps resident unless it is asked.
OrtStatus* return_freed_memory(OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
  *state = nullptr;
  return nullptr;
}

}  // namespace

Provider::Provider(const OrtSessionOptions* session, const OrtLogger* logger)
    : StateOwner{}, options_(session), decisions_(logger, options_.decisions_file) {
  state = settle_state(options_.isa, logger);
  for (const std::string& notice : state->notices()) decisions_.record_warning(notice);

  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return guarded(kProviderName,
                   [&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph** groups, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** kernels, OrtNode** context_nodes) noexcept {
    return guarded(kProviderName, [&] {
      if (count == 0) return;
      static_cast<Provider*>(self)->compile({groups, count}, {fused, count}, kernels,
                                            context_nodes);
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** kernels, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<GemmKernel*>(kernels[i]);
  };
}

// ONNX Runtime only logs an error from here, and goes on. So contexts are checked in `compile`.
void Provider::claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
  claimed_.clear();
  Pass pass{claims, WeightPacker(graph.GetModelPath()), find_reason_to_decline(graph), {}};
  size_t operators = 0;
  size_t gemms = 0;
  size_t taken = 0;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    if (is_assigned(node)) continue;
    if (node.GetDomain() == kDomainName) {
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddSingleNode(claims, node));
      ++operators;
    } else if (is_our_context(node)) {
      fuse({node}, /*drop_constants=*/false, claims);
      decisions_.took(node, "weights that were packed and saved");
      ++operators;
    } else if (is_gemm(node)) {
      ++gemms;
      if (!pass.decided.contains(node.GetId())) taken += claim_gemms(node, pass);
    }
  }
  if (operators + gemms == 0) return;
  const std::string summary = join("running ", operators, " fused operators and ", taken, " of ",
                                   gemms, " MatMul and Gemm nodes");
  if (operators == 0 && !pass.reason_to_decline.empty()) {
    decisions_.warn(join(summary, ": ", pass.reason_to_decline));
  } else {
    decisions_.inform(summary);
  }
}

// Takes the node with its group, or leaves it. Returns the number of GEMMs taken.
size_t Provider::claim_gemms(Ort::ConstNode node, Pass& pass) {
  try {
    const GemmGroup group = match_group(node, pass.decided);
    require(pass.reason_to_decline.empty(), pass.reason_to_decline);
    const PackedGemm packed = pass.packer.pack(group);
    for (const std::string& output : packed.outputs) claimed_[output] = packed;

    std::vector<Ort::ConstNode> nodes;
    for (const GemmMatch& gemm : group) {
      nodes.insert(nodes.end(), gemm.nodes.begin(), gemm.nodes.end());
      decisions_.took(gemm.nodes.front(),
                      describe(gemm) + (group.size() > 1 ? ", Q, K and V together" : ""));
    }
    for (const Ort::ConstNode& member : nodes) pass.decided.insert(member.GetId());
    fuse(nodes, /*drop_constants=*/true, pass.claims);
    return group.size();
  } catch (const std::invalid_argument& refusal) {
    pass.decided.insert(node.GetId());
    decisions_.left(node, refusal.what());
    return 0;
  }
}

void Provider::compile(std::span<const OrtGraph* const> groups,
                       std::span<const OrtNode* const> fused, OrtNodeComputeInfo** kernels,
                       OrtNode** context_nodes) {
  const std::filesystem::path model = Ort::ConstGraph(groups.front()).GetModelPath();
  ContextLoader loader(model.empty() && !options_.context.save ? options_.context.model : model);
  std::vector<PackedGemm> gemms;
  std::vector<std::unique_ptr<GemmKernel>> made;
  for (size_t i = 0; i < fused.size(); ++i) {
    const Ort::ConstNode node(fused[i]);
    const Ort::ConstNode first = Ort::ConstGraph(groups[i]).GetNodes().at(0);
    gemms.push_back(is_our_context(first) ? loader.load(first)
                                          : claimed_.at(node.GetOutputs().at(0).GetName()));
    made.push_back(std::make_unique<GemmKernel>(gemms.back(), node, *state));
  }
  claimed_.clear();

  if (options_.context.save) {
    // ONNX Runtime keeps only the nodes of the last call.
    require(!std::exchange(saved_context_, true),
            "cannot save a context for a model with functions that are inlined late");
    for (Ort::Node& node : save_context(gemms, fused, options_.context, model)) {
      *context_nodes++ = node.release();
    }
  }
  made.front()->CreateState = return_freed_memory;
  for (std::unique_ptr<GemmKernel>& kernel : made) *kernels++ = kernel.release();
}

// Why all of this graph's standard GEMMs are left to the CPU provider, if they are.
std::string Provider::find_reason_to_decline(Ort::ConstGraph graph) const {
  const Isa& isa = state->isa();
  std::string slower = join("the ", isa.name, " back end is no faster than ONNX Runtime's own");
  if (isa.bf16_weights_as == "fp32") return slower;
  if (!isa.needs("avx512f") && missing_features("avx512f").empty()) return slower + " AVX-512";
  if (!options_.small_models && count_weights(graph) < kLeastWeights) {
    return "a model this small gains only on many rows; the option small_models=1, or "
           "ORT_AMX_SMALL_MODELS=1, takes it anyway";
  }
  if (options_.context.save && graph.GetParentNode() != nullptr) {
    return "ONNX Runtime cannot save a context inside a branch or a loop";
  }
  return "";
}

}  // namespace amx
