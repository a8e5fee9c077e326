#include "kernels/kv_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "kernels/error.h"

namespace amx {
namespace {

// Keeping fewer tokens than these would take a page, and copy half of one, to save little.
constexpr size_t kLeastRepeated = 8;
constexpr size_t kLeastNew = 64;

}  // namespace

KvCache::~KvCache() {
  if (tree_ && memory_ != nullptr) munmap(memory_, tree_->capacity() * page_bytes());
}

size_t KvCache::add_layer(const Heads& heads, size_t encoded_page_bytes) {
  const std::scoped_lock lock(mutex_);
  require(!tree_, "the key-value cache is in use by another session");
  layers_.push_back({heads, EncodedPage::floats_for(encoded_page_bytes)});
  return layers_.size() - 1;
}

void KvCache::add_planner(const PlanRules& rules) {
  const std::scoped_lock lock(mutex_);
  // With two, equal ids would not mean equal keys.
  model_can_reuse_ = ++planners_ == 1 && rules.can_reuse();
  model_generates_ = rules.pooling == Pooling::kMarked;
}

void KvCache::lay_out_page() {
  // Saturates, so that absurd heads leave no room instead of wrapping around.
  constexpr size_t kMost = std::numeric_limits<size_t>::max() / (4 * sizeof(float));
  for (Layer& layer : layers_) {
    // Only decoding reads a page often enough to repay a second form of it.
    if (!model_generates_) layer.encoded_floats = 0;
    layer.offset = page_floats_;
    const size_t head_floats = 2 * kPageTokens * layer.heads.size + layer.encoded_floats;
    const size_t floats = layer.heads.keys * std::min(head_floats, kMost / layer.heads.keys);
    page_floats_ = std::min(page_floats_ + floats, kMost);
  }
}

// The first use settles the capacity, and reserves addresses. Memory follows as pages are written.
PageTree& KvCache::tree() {
  if (tree_) return *tree_;
  lay_out_page();
  constexpr size_t kMostPages = std::numeric_limits<int32_t>::max();
  const size_t pages =
      model_can_reuse_ && !layers_.empty() ? std::min(budget_bytes_ / page_bytes(), kMostPages) : 0;
  if (pages > 0) {
    void* memory = mmap(nullptr, pages * page_bytes(), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(memory != MAP_FAILED, "cannot reserve ", budget_bytes_,
            " bytes of addresses for the key-value cache: lower its budget");
    madvise(memory, pages * page_bytes(), MADV_HUGEPAGE);
    memory_ = static_cast<float*>(memory);
  }
  return tree_.emplace(pages);
}

KvPages KvCache::layer(size_t number) {
  const std::scoped_lock lock(mutex_);
  const size_t pages = tree().capacity();
  const auto [heads, encoded_floats, offset] = layers_[number];
  return {pages > 0 ? memory_ + offset : nullptr,
          pages,
          page_floats_,
          heads.size,
          encoded_floats,
          heads.keys};
}

size_t KvCache::find(PageTree::Ids ids) {
  const std::scoped_lock lock(mutex_);
  return tree().find(ids);
}

KvCache::Stats KvCache::stats() {
  const std::scoped_lock lock(mutex_);
  Stats stats = stats_;
  stats.capacity = tree().capacity() * kPageTokens;
  stats.evicted = tree().evicted_tokens();
  stats.held = tree().held_tokens();
  stats.bytes = tree().pages_ever_used() * page_bytes();
  return stats;
}

KvCache::Run::~Run() {
  const std::scoped_lock lock(cache_->mutex_);
  if (std::optional<PageTree>& tree = cache_->tree_) tree->release(pins_, committed_);
}

void KvCache::Run::read(std::span<RowStart> rows, PagePlan& pages) {
  const std::scoped_lock lock(cache_->mutex_);
  std::vector<int32_t>& table = pages.block_table;
  // Rows with the same start must name the same parent, or they could share no token after it.
  std::map<std::pair<int32_t, size_t>, int32_t> parents;
  for (RowStart& row : rows) {
    const size_t first_entry = table.size();
    row.cached = cache_->tree().read(row.ids.first(row.reusable), pins_, table);
    if (row.cached == 0) continue;
    const auto [known, is_new] =
        parents.try_emplace({table.back(), row.cached}, parent_for_start(pages.starts.size()));
    row.parent = known->second;
    if (is_new) {
      pages.starts.push_back({static_cast<int32_t>(row.cached), static_cast<int32_t>(first_entry)});
    } else {
      table.resize(first_entry);
    }
  }
}

void KvCache::Run::write(std::span<const RowStart> rows, const TokenPlan& plan,
                         PageTree::Ids favourite, PagePlan& pages) {
  const std::scoped_lock lock(cache_->mutex_);
  cache_->sightings_.begin_run();
  for (size_t index = 0; index < rows.size(); ++index) {
    const RowStart& row = rows[index];
    cache_->stats_.hits += row.cached;
    cache_->stats_.misses += row.length - row.cached;

    // What follows a row's first wanted token is a guess, or a label.
    const size_t firm = std::min(row.ids.size(), row.reusable + 1);
    size_t kept = row.ids.size();
    size_t protect = kept;
    if (keep_ != Keep::kAll) {
      const auto if_gains = [&](size_t least, size_t length) {
        return length >= row.cached + least ? length : 0;
      };
      const Sightings::Seen seen = cache_->sightings_.note(row.ids.first(firm), row.cached);
      protect = std::max(if_gains(1, common_length(row.ids, favourite)),
                         if_gains(kLeastRepeated, seen.in_earlier_run));
      kept = std::max({protect, if_gains(kLeastRepeated, seen.in_this_run),
                       keep_ == Keep::kNew ? if_gains(kLeastNew, firm) : 0});
    }
    if (kept <= row.cached) continue;
    const size_t overflow = cache_->tree().write(
        {row.ids.first(kept), protect, firm, plan.tokens_of(index).first(kept - row.cached)}, pins_,
        pages);
    if (keep_ == Keep::kAll) cache_->stats_.overflow += overflow;
  }
}

}  // namespace amx
