// How a session gets a key-value cache. Its owner creates one through the C functions in
// cache_api.cc, and names it in the session's configuration. The owner also brackets each run, on
// the thread that runs it, because ONNX Runtime tells an operator nothing of a run's end.
#pragma once

#include <memory>
#include <span>

#include "cache/kv_cache.h"
#include "ops/ort.h"

namespace amx {

// Null if the node's session has none.
std::shared_ptr<KvCache> cache_of_node(const OrtKernelInfo* node);

// The run that this thread has begun on `cache`, or else null.
KvCache::Run* current_run(const KvCache* cache);

// That run's input_ids with their scopes (token_plan.h), if it has any. They come this way because
// other nodes may read the graph's input too.
std::span<const int64_t> scoped_ids(const KvCache* cache);

}  // namespace amx
