#include "ops/fixed_prefix.h"

#include <map>
#include <numeric>
#include <utility>

#include "kernels/error.h"

namespace amx {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<int32_t, FixedPrefix*> by_id;
  uint32_t last_id = 0;
};

// Never destroyed, as a session may be closed while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

FixedPrefix::FixedPrefix(std::vector<int64_t> ids, size_t layers)
    : ids_(std::move(ids)), layers_(layers) {
  const std::scoped_lock lock(registry().mutex);
  id_ = static_cast<int32_t>(++registry().last_id);
  registry().by_id[id_] = this;
}

FixedPrefix::~FixedPrefix() {
  const std::scoped_lock lock(registry().mutex);
  registry().by_id.erase(id_);
}

void FixedPrefix::report_ready(int32_t id) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().by_id.find(id);
  require(found != registry().by_id.end(), "the plan names a prefix that no PackTokens node has");
  ++found->second->ready_;
}

void FixedPrefix::read(std::span<RowStart> rows, PagePlan& pages) const {
  std::map<size_t, int32_t> parents;
  for (RowStart& row : rows) {
    row.cached = common_length(row.ids.first(row.reusable), ids_);
    if (row.cached == 0) continue;
    const auto [known, is_new] =
        parents.try_emplace(row.cached, parent_for_start(pages.starts.size()));
    row.parent = known->second;
    if (is_new) pages.starts.push_back({static_cast<int32_t>(row.cached), 0});
  }
  pages.block_table.resize(ceil_div(ids_.size(), kPageTokens));
  std::iota(pages.block_table.begin(), pages.block_table.end(), 0);
}

void PrefixPages::fill(int32_t prefix_id, Matrix<const float> kv, size_t head_size,
                       const Executor& executor) {
  const std::scoped_lock lock(filling_);
  if (filled_) return;
  const size_t count = ceil_div(kv.rows, kPageTokens);
  values_.resize(count * kPageTokens * kv.columns);
  pages_ = {values_.data(), count, kPageTokens * kv.columns, head_size};
  std::vector<TokenStore> stores;
  constexpr auto kSlots = static_cast<int32_t>(kPageTokens);
  for (int32_t token = 0; std::cmp_less(token, kv.rows); ++token)
    stores.push_back({token, token / kSlots, token % kSlots});
  write_pages(pages_, kv, stores, {}, executor);
  prefix_id_ = prefix_id;
  filled_ = true;
  FixedPrefix::report_ready(prefix_id);
}

KvPages PrefixPages::read(int32_t prefix_id) const {
  require(filled_ && prefix_id == prefix_id_,
          "the plan counts on a prefix that this node has not computed: the attribute layers of "
          "PackTokens must be the number of Attention nodes");
  return pages_;
}

}  // namespace amx
