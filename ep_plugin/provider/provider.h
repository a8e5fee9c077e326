// One session's provider. It claims our operators, our saved contexts, and the standard GEMMs that
// it runs faster.
#pragma once

#include <map>
#include <set>
#include <string>

#include "ops/session_state.h"
#include "provider/decisions.h"
#include "provider/options.h"
#include "provider/weight_packer.h"

namespace amx {

class Provider : public StateOwner {
 public:
  Provider(const OrtSessionOptions* session, const OrtLogger* logger);

 private:
  // The work on one graph, which may be a branch or the body of a loop.
  struct Pass {
    OrtEpGraphSupportInfo* claims;
    WeightPacker packer;
    std::string reason_to_decline;  // why all its GEMMs are left, if they are
    std::set<size_t> decided;       // the ids of the nodes that were taken or left so far
  };

  void claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims);
  size_t claim_gemms(Ort::ConstNode node, Pass& pass);
  void compile(std::span<const OrtGraph* const> groups, std::span<const OrtNode* const> fused,
               OrtNodeComputeInfo** kernels, OrtNode** context_nodes);
  std::string find_reason_to_decline(Ort::ConstGraph graph) const;

  Options options_;
  Decisions decisions_;
  bool saved_context_ = false;
  // Only packing tells whether weights are usable, so they are packed when they are claimed. Here
  // they wait for `compile`, by the name of each output.
  std::map<std::string, PackedGemm> claimed_;
};

}  // namespace amx
