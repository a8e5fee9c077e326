#include "provider/provider.h"

#include <malloc.h>

#include <vector>

#include "kernels/environment.h"
#include "kernels/isa.h"
#include "ops/domain.h"
#include "provider/product.h"

namespace amx {
namespace {

// Stock products read weights that stay in L3 faster than we convert them, unless the rows are
// many. This many fill 32 MB in fp32.
constexpr size_t kLeastWeights = 8'000'000;

size_t count_weights(Ort::ConstGraph graph) {
  size_t count = 0;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    if (!is_product(node)) continue;
    if (const auto weights = as_constant(node.GetInputs()[1])) count += weights->data().size();
  }
  return count;
}

// Why stock products could be faster, for this graph on this machine.
std::string find_handicap(Ort::ConstGraph graph) {
  const std::string_view isa = select_isa().isa.name;
  if (isa == "portable") return "the portable back end is no faster than ONNX Runtime's own";
#if defined(__x86_64__)
  if (isa == "avx2" && __builtin_cpu_supports("avx512f")) {
    return "the avx2 back end is no faster than ONNX Runtime's own AVX-512";
  }
#endif
  if (!is_set("ORT_AMX_SMALL_MODELS") && count_weights(graph) < kLeastWeights) {
    return "a model this small gains only on many rows; ORT_AMX_SMALL_MODELS=1 takes it anyway";
  }
  return "";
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

Provider::Provider(const Ort::Logger& logger) : OrtEp{}, logger_(logger), machine_(logger) {
  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return guarded(kProviderName,
                   [&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph**, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** kernels, OrtNode**) noexcept {
    return guarded(kProviderName, [&] {
      for (size_t i = 0; i < count; ++i) {
        kernels[i] = static_cast<Provider*>(self)->compile(Ort::ConstNode(fused[i]));
      }
      if (count > 0) kernels[0]->CreateState = return_freed_memory;
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** kernels, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<ProductKernel*>(kernels[i]);
  };
}

void Provider::claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
  claimed_.clear();
  handicap_ = find_handicap(graph);
  WeightPacker packer(graph.GetModelPath());
  size_t operators = 0;
  size_t products = 0;
  size_t taken = 0;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    if (is_assigned(node)) continue;
    if (node.GetDomain() == kDomainName) {
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddSingleNode(claims, node));
      ++operators;
    } else if (is_product(node)) {
      ++products;
      taken += claim_product(node, packer, claims) ? 1 : 0;
    }
  }
  if (operators + products == 0) return;
  const bool futile = operators == 0 && !handicap_.empty();
  log(futile ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_INFO,
      join("running ", operators, " fused operators and ", taken, " of ", products,
           " MatMul and Gemm nodes", futile ? ": " + handicap_ : ""));
}

// `ort-amx inspect` reads these two messages.
bool Provider::claim_product(Ort::ConstNode node, WeightPacker& packer,
                             OrtEpGraphSupportInfo* claims) {
  try {
    const Product product = match_product(node);
    require(handicap_.empty(), handicap_);
    claimed_[product.result().GetName()] =
        std::make_unique<ProductKernel>(product, packer, machine_);

    const std::vector<const OrtNode*> nodes(product.nodes.begin(), product.nodes.end());
    const OrtNodeFusionOptions options{ORT_API_VERSION, /*drop_constant_initializers=*/true};
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(),
                                                                        nodes.size(), &options));
    log(ORT_LOGGING_LEVEL_INFO, join("took ", describe(node), ": ", describe(product)));
    return true;
  } catch (const std::invalid_argument& refusal) {
    log(ORT_LOGGING_LEVEL_INFO, join("left ", describe(node), ": ", refusal.what()));
    return false;
  }
}

OrtNodeComputeInfo* Provider::compile(Ort::ConstNode fused) {
  const auto entry = claimed_.extract(fused.GetOutputs().at(0).GetName());
  require(!entry.empty() && fused.GetInputs().size() == 1, describe(fused), " was not claimed");
  return entry.mapped().release();
}

void Provider::log(OrtLoggingLevel level, const std::string& message) const {
  ORT_CXX_LOG(logger_, level, join("onnxruntime-ep-amx: ", message).c_str());
}

}  // namespace amx
