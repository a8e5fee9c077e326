#include "provider/factory.h"

#include <memory>
#include <type_traits>

#include "ops/domain.h"
#include "provider/provider.h"

namespace amx {
namespace {

// One device only, however many CPUs there are: threads come from the session.
OrtStatus* offer_cpu(OrtEpFactory* self, const OrtHardwareDevice* const* devices, size_t count,
                     OrtEpDevice** offers, size_t room, size_t* offered) noexcept {
  *offered = 0;
  return guarded(kProviderName, [&] {
    for (size_t i = 0; i < count && room > 0 && *offered == 0; ++i) {
      Ort::ConstHardwareDevice device(devices[i]);
      if (device.Type() != OrtHardwareDeviceType_CPU) continue;
      offers[0] = Ort::EpDevice(*self, device).release();
      *offered = 1;
    }
  });
}

OrtStatus* create_provider(OrtEpFactory*, const OrtHardwareDevice* const*,
                           const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* session,
                           const OrtLogger* logger, OrtEp** provider) noexcept {
  return guarded(kProviderName,
                 [&] { *provider = std::make_unique<Provider>(session, logger).release(); });
}

template <class T>
OrtStatus* answer(T* where, std::type_identity_t<T> value) {
  *where = value;
  return nullptr;
}

}  // namespace

Factory::Factory() : OrtEpFactory{} {
  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
  GetVendor = [](const OrtEpFactory*) noexcept { return "onnxruntime-ep-amx"; };
  GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
  GetVersion = [](const OrtEpFactory*) noexcept { return AMX_VERSION; };

  GetSupportedDevices = offer_cpu;
  CreateEp = create_provider;
  ReleaseEp = [](OrtEpFactory*, OrtEp* self) noexcept { delete static_cast<Provider*>(self); };

  GetNumCustomOpDomains = [](OrtEpFactory*, size_t* count) noexcept { return answer(count, 1); };
  GetCustomOpDomains = [](OrtEpFactory*, OrtCustomOpDomain** domains, size_t) noexcept {
    return guarded(kProviderName, [&] { domains[0] = operator_domain(); });
  };

  // Tensors stay in the CPU provider's memory, but ONNX Runtime calls these without a check.
  CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                       OrtAllocator** allocator) noexcept { return answer(allocator, nullptr); };
  ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
  CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept {
    return answer(transfer, nullptr);
  };
  IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
}

}  // namespace amx
