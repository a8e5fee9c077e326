#include "ops/domain.h"

#include "ops/operators.h"

namespace amx {
namespace {

OrtCustomOpInputOutputCharacteristic characteristic(const Port& port) {
  if (port.presence == kVariadic) return INPUT_OUTPUT_VARIADIC;
  return port.presence == kOptional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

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
      return characteristic(Op::kInputs[i]);
    };
    GetVariadicInputMinArity = [](const OrtCustomOp*) { return 1; };
    GetVariadicInputHomogeneity = [](const OrtCustomOp*) { return 0; };
    GetOutputTypeCount = [](const OrtCustomOp*) { return std::size(Op::kOutputs); };
    GetOutputType = [](const OrtCustomOp*, size_t i) { return Op::kOutputs[i].type; };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t i) {
      return characteristic(Op::kOutputs[i]);
    };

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

OrtCustomOpDomain* make_domain() {
  Ort::CustomOpDomain domain(kDomainName);
  for_each_operator([&]<class Op> {
    static const Registration<Op> on_cpu("CPUExecutionProvider");
    static const Registration<Op> on_ours(kProviderName);
    domain.Add(&on_cpu);
    domain.Add(&on_ours);
  });
  return domain.release();
}

}  // namespace

OrtCustomOpDomain* operator_domain() {
  // Never freed, as a session may outlive any owner.
  static OrtCustomOpDomain* const domain = make_domain();
  return domain;
}

}  // namespace amx

AMX_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  if (OrtStatus* error = amx::init_api(base)) return error;
  return amx::guarded("onnxruntime-ep-amx", [&] {
    Ort::ThrowOnError(Ort::GetApi().AddCustomOpDomain(options, amx::operator_domain()));
  });
}
