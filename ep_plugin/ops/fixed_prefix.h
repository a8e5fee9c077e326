// A template's fixed start is computed once, even in a session that has no key-value cache. Nobody
// tells us when such a session's run has ended, so PackTokens puts the prefix into each plan until
// every Attention node has kept it. A run that is stopped halfway, or races another, does no harm.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "kernels/kv_pages.h"
#include "kernels/token_plan.h"

namespace amx {

// PackTokens' side: counts the nodes that are ready. They find it by the id in the plan.
class FixedPrefix {
 public:
  FixedPrefix(std::vector<int64_t> ids, size_t layers);
  ~FixedPrefix();
  FixedPrefix(const FixedPrefix&) = delete;
  FixedPrefix& operator=(const FixedPrefix&) = delete;

  int32_t id() const { return id_; }
  std::span<const int64_t> ids() const { return ids_; }
  bool complete() const { return ready_ >= layers_; }

  // Once complete: gives each row as much of the prefix as it begins with.
  void read(std::span<RowStart> rows, PagePlan& pages) const;

  static void report_ready(int32_t id);

 private:
  int32_t id_;
  std::vector<int64_t> ids_;
  size_t layers_;
  std::atomic<size_t> ready_ = 0;
};

// An Attention node's side: written once, and then only read.
class PrefixPages {
 public:
  void fill(int32_t prefix_id, Matrix<const float> kv, size_t head_size, const Executor& executor);

  // Throws unless it was filled with that prefix.
  KvPages read(int32_t prefix_id) const;

 private:
  std::mutex filling_;
  std::atomic<bool> filled_ = false;
  int32_t prefix_id_ = 0;
  std::vector<float> values_;
  KvPages pages_;
};

}  // namespace amx
