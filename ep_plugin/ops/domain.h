// The domain that holds all our operators.
#pragma once

#include "ops/ort.h"

namespace amx {

inline constexpr const char* kDomainName = "onnxruntime_ep_amx";
inline constexpr const char* kProviderName = "AmxExecutionProvider";

// Every operator is in it twice: for the CPU provider, and for ours.
OrtCustomOpDomain* operator_domain();

}  // namespace amx
