#include "ops/prefix_cache.h"

#include <map>

#include "kernels/error.h"

namespace amx {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int32_t, PrefixProgress*> by_id;
  uint32_t last_id = 0;
};

// Never destroyed, as a session may be closed while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

PrefixProgress::PrefixProgress(size_t layers) : layers_(layers) {
  const std::scoped_lock lock(registry().mutex);
  id_ = static_cast<int32_t>(++registry().last_id);
  registry().by_id[id_] = this;
}

PrefixProgress::~PrefixProgress() {
  const std::scoped_lock lock(registry().mutex);
  registry().by_id.erase(id_);
}

void PrefixProgress::report_ready(int32_t id) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().by_id.find(id);
  require(found != registry().by_id.end(), "the plan names a prefix that no PackTokens node has");
  ++found->second->ready_;
}

void PrefixCache::fill(int32_t prefix_id, Matrix<const float> kv) {
  const std::scoped_lock lock(filling_);
  if (filled_) return;
  values_.assign(kv[0], kv[kv.rows]);
  kv_ = {values_.data(), kv.rows, kv.columns};
  prefix_id_ = prefix_id;
  filled_ = true;
  PrefixProgress::report_ready(prefix_id);
}

Matrix<const float> PrefixCache::read(int32_t prefix_id, size_t tokens) const {
  require(filled_ && prefix_id == prefix_id_ && tokens == kv_.rows,
          "the plan counts on a prefix that this node has not computed: the attribute layers of "
          "PackTokens must be the number of Attention nodes");
  return kv_;
}

}  // namespace amx
