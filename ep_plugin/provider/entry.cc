// What ONNX Runtime looks up in a provider's library.
#include "provider/factory.h"

AMX_EXPORT OrtStatus* CreateEpFactories(const char* /*registration_name*/, const OrtApiBase* base,
                                        const OrtLogger*, OrtEpFactory** factories, size_t room,
                                        size_t* count) {
  if (OrtStatus* error = amx::init_api(base)) return error;
  return amx::guarded("onnxruntime-ep-amx", [&] {
    amx::require(room >= 1, "there is no room for a factory");
    factories[0] = new amx::Factory;
    *count = 1;
  });
}

AMX_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<amx::Factory*>(factory);
  return nullptr;
}
