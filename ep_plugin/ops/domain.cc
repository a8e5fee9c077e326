#include "ops/domain.h"

#include "ops/attention.h"
#include "ops/gated_mlp.h"
#include "ops/head.h"
#include "ops/linear.h"
#include "ops/pack_tokens.h"
#include "ops/qkv_projection.h"
#include "ops/rms_norm.h"
#include "ops/rotary_table.h"
#include "ops/unpack_tokens.h"

namespace amx {
namespace {

// An operator class, as ONNX Runtime wants it, for one execution provider.
template <class Op>
class Registration : public OrtCustomOp {
 public:
  explicit Registration(const char* provider) : OrtCustomOp{}, provider_(provider) {
    version = ORT_API_VERSION;
    GetName = [](const OrtCustomOp*) { return Op::kName; };
    GetExecutionProviderType = [](const OrtCustomOp* self) {
      return static_cast<const Registration*>(self)->provider_;
    };
    GetStartVersion = [](const OrtCustomOp*) { return 1; };
    GetEndVersion = [](const OrtCustomOp*) { return 1; };

    GetInputTypeCount = [](const OrtCustomOp*) { return std::size(Op::kInputs); };
    GetInputType = [](const OrtCustomOp*, size_t i) { return Op::kInputs[i].type; };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    GetInputCharacteristic = [](const OrtCustomOp*, size_t i) {
      return Op::kInputs[i].presence == kOptional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
    };
    GetOutputTypeCount = [](const OrtCustomOp*) { return std::size(Op::kOutputs); };
    GetOutputType = [](const OrtCustomOp*, size_t i) { return Op::kOutputs[i].type; };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };

    CreateKernelV2 = [](const OrtCustomOp*, const OrtApi*, const OrtKernelInfo* info, void** op) {
      return guarded(Op::kName, [&] { *op = new Op(Attributes(info)); });
    };
    KernelComputeV2 = [](void* op, OrtKernelContext* context) {
      return guarded(Op::kName,
                     [&] { static_cast<const Op*>(op)->compute(Call(context, Op::kInputs)); });
    };
    KernelDestroy = [](void* op) { delete static_cast<Op*>(op); };
  }

 private:
  const char* provider_;
};

template <class... Ops>
struct Domain {
  static OrtCustomOpDomain* make() {
    Ort::CustomOpDomain domain(kDomainName);
    (add<Ops>(domain), ...);
    return domain.release();
  }

  template <class Op>
  static void add(Ort::CustomOpDomain& domain) {
    static const Registration<Op> on_cpu("CPUExecutionProvider");
    static const Registration<Op> on_ours(kProviderName);
    domain.Add(&on_cpu);
    domain.Add(&on_ours);
  }
};

}  // namespace

OrtCustomOpDomain* operator_domain() {
  // Never freed, as a session may outlive any owner.
  static OrtCustomOpDomain* const domain =
      Domain<PackTokens, RotaryTable, QkvProjection, Attention, Linear, GatedMlp, RmsNorm, Head,
             UnpackTokens>::make();
  return domain;
}

}  // namespace amx

AMX_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  if (OrtStatus* error = amx::init_api(base)) return error;
  return amx::guarded("onnxruntime-ep-amx", [&] {
    Ort::ThrowOnError(Ort::GetApi().AddCustomOpDomain(options, amx::operator_domain()));
  });
}
