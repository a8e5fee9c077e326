#include "ops/cache_api.h"

#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace amx {
namespace {

constexpr const char* kConfigKey = "ep.amx.kv_cache";

// Caches go by number, since a session's configuration is text that anyone may have written.
class Registry {
 public:
  // Never destroyed, as a session may be closed while the process exits.
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  uint64_t add(size_t budget_bytes) {
    const std::scoped_lock lock(mutex_);
    caches_[++last_number_] = std::make_shared<KvCache>(budget_bytes);
    return last_number_;
  }

  void remove(uint64_t number) {
    const std::scoped_lock lock(mutex_);
    caches_.erase(number);
  }

  std::shared_ptr<KvCache> at(uint64_t number) {
    const std::scoped_lock lock(mutex_);
    const auto found = caches_.find(number);
    require(found != caches_.end(), "there is no key-value cache with the number ", number);
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<KvCache>> caches_;
  uint64_t last_number_ = 0;
};

thread_local std::optional<KvCache::Run> run_of_thread;
thread_local std::span<const int64_t> ids_of_run;

// The C functions return null, or else a message that lasts until the thread's next failure.
template <class Work>
const char* message_of(const Work& work) noexcept {
  try {
    work(Registry::instance());
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

std::shared_ptr<KvCache> cache_of_node(const OrtKernelInfo* node) {
  const Ort::KeyValuePairs config = Ort::ConstKernelInfo(node).GetConfigEntries();
  const char* number = config.GetValue(kConfigKey);
  return number != nullptr ? Registry::instance().at(std::strtoull(number, nullptr, 10)) : nullptr;
}

KvCache::Run* current_run(const KvCache* cache) {
  return run_of_thread && &run_of_thread->cache() == cache ? &*run_of_thread : nullptr;
}

std::span<const int64_t> scoped_ids(const KvCache* cache) {
  return current_run(cache) != nullptr ? ids_of_run : std::span<const int64_t>();
}

AMX_EXPORT const char* AmxCacheCreate(uint64_t budget_bytes, uint64_t* cache) {
  return message_of([&](Registry& caches) { *cache = caches.add(budget_bytes); });
}

// Its memory is freed once its session is closed too.
AMX_EXPORT const char* AmxCacheRelease(uint64_t cache) {
  return message_of([&](Registry& caches) { caches.remove(cache); });
}

AMX_EXPORT const char* AmxCacheStats(uint64_t cache, KvCache::Stats* stats) {
  return message_of([&](Registry& caches) { *stats = caches.at(cache)->stats(); });
}

AMX_EXPORT const char* AmxCacheFind(uint64_t cache, const int64_t* ids, uint64_t count,
                                    uint64_t* found) {
  return message_of([&](Registry& caches) { *found = caches.at(cache)->find({ids, count}); });
}

// One run of the session, in sequential mode, goes between these two.
AMX_EXPORT const char* AmxCacheBeginRun(uint64_t cache, Keep keep, const int64_t* scoped_ids,
                                        uint64_t count) {
  ids_of_run = {scoped_ids, count};
  return message_of([&](Registry& caches) { run_of_thread.emplace(caches.at(cache), keep); });
}

AMX_EXPORT const char* AmxCacheEndRun(bool succeeded) {
  if (run_of_thread && succeeded) run_of_thread->commit();
  run_of_thread.reset();
  return nullptr;
}

}  // namespace amx
