// A template's fixed start is computed once for a session. Until every Attention node has kept the
// prefix's keys and values, PackTokens puts the prefix into each plan; from then on it leaves it
// out. So a run that is stopped halfway, or races with another, does no harm.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "kernels/matrix.h"

namespace amx {

// PackTokens' side: counts the nodes that are ready. They find it by the id in the plan.
class PrefixProgress {
 public:
  explicit PrefixProgress(size_t layers);
  ~PrefixProgress();
  PrefixProgress(const PrefixProgress&) = delete;
  PrefixProgress& operator=(const PrefixProgress&) = delete;

  int32_t id() const { return id_; }
  bool complete() const { return ready_ >= layers_; }

  static void report_ready(int32_t id);

 private:
  int32_t id_;
  size_t layers_;
  std::atomic<size_t> ready_ = 0;
};

// An Attention node's side: written once, and then only read.
class PrefixCache {
 public:
  void fill(int32_t prefix_id, Matrix<const float> kv);

  // Throws unless it was filled with that many tokens of that prefix.
  Matrix<const float> read(int32_t prefix_id, size_t tokens) const;

 private:
  std::mutex filling_;
  std::atomic<bool> filled_ = false;
  int32_t prefix_id_ = 0;
  std::vector<float> values_;
  Matrix<const float> kv_;
};

}  // namespace amx
