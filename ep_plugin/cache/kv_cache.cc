#include "cache/kv_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "kernels/error.h"

namespace amx {
namespace {

// A new start that is shorter than this is soon computed again.
constexpr size_t kLeastNew = 64;

}  // namespace

KvCache::~KvCache() {
  if (tree_ && memory_ != nullptr) munmap(memory_, tree_->capacity() * page_bytes_);
}

size_t KvCache::add_layers(const Heads& heads, size_t count) {
  const std::scoped_lock lock(mutex_);
  require(!tree_, "the key-value cache is in use by another session");
  layers_.insert(layers_.end(), count, {heads});
  return layers_.size() - count;
}

void KvCache::add_planner(const PlanRules& rules, size_t prefix) {
  const std::scoped_lock lock(mutex_);
  // With two, equal ids would not mean equal keys.
  model_can_reuse_ = ++planners_ == 1 && rules.can_reuse();
  least_pages_ = pages_for(prefix);
}

void KvCache::lay_out_page() {
  // Saturates, so that absurd heads leave no room instead of wrapping around.
  constexpr size_t kMost = std::numeric_limits<size_t>::max() / 4;
  for (Layer& layer : layers_) {
    layer.offset = page_bytes_;
    const size_t head_bytes = PageLayout{layer.heads.size}.bytes();
    const size_t bytes = layer.heads.keys * std::min(head_bytes, kMost / layer.heads.keys);
    page_bytes_ = std::min(page_bytes_ + bytes, kMost);
  }
}

// The first use settles the capacity, and reserves addresses. Memory follows as pages are written.
PageTree& KvCache::tree() {
  if (tree_) return *tree_;
  lay_out_page();
  constexpr size_t kMostPages = std::numeric_limits<int32_t>::max();
  size_t pages = 0;
  if (model_can_reuse_ && !layers_.empty()) {
    pages = std::clamp(budget_bytes_ / page_bytes_, least_pages_, kMostPages);
    pages = std::min(pages, std::numeric_limits<size_t>::max() / page_bytes_);
  }
  if (pages > 0) {
    void* memory = mmap(nullptr, pages * page_bytes_, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(memory != MAP_FAILED, "cannot reserve ", pages * page_bytes_,
            " bytes of addresses for the key-value cache: lower its budget");
    madvise(memory, pages * page_bytes_, MADV_HUGEPAGE);
    memory_ = static_cast<std::byte*>(memory);
  }
  return tree_.emplace(pages);
}

KvPages KvCache::layer(size_t number) {
  const std::scoped_lock lock(mutex_);
  const size_t pages = tree().capacity();
  const auto [heads, offset] = layers_[number];
  return {pages > 0 ? memory_ + offset : nullptr, pages, page_bytes_, {heads.size}};
}

PageTree::Ids KvCache::read_prefix(PageTree::Ids prefix, std::span<RowStart> rows,
                                   PagePlan& pages) {
  const std::scoped_lock lock(mutex_);
  if (tree().capacity() == 0) return {};
  if (layers_with_prefix_ == layers_.size()) {
    PageTree::Pins pins;
    read_starts(rows, pins, pages);
    tree().release(pins, true);  // Nothing would evict these pages.
    return {};
  }
  if (prefix_pins_.empty()) {
    std::vector<int32_t> tokens(prefix.size());
    std::iota(tokens.begin(), tokens.end(), 0);
    tree().write({prefix, prefix.size(), prefix.size(), tokens}, prefix_pins_, prefix_plan_);
  }
  pages = prefix_plan_;
  return prefix;
}

void KvCache::prefix_stored_in(size_t layers) {
  const std::scoped_lock lock(mutex_);
  layers_with_prefix_ += layers;
  if (layers_with_prefix_ == layers_.size()) tree().release(prefix_pins_, true);
}

size_t KvCache::find(PageTree::Ids ids) {
  const std::scoped_lock lock(mutex_);
  return tree().find(ids);
}

KvCache::Stats KvCache::stats() {
  const std::scoped_lock lock(mutex_);
  Stats stats = stats_;
  stats.capacity = tokens_in(tree().capacity());
  stats.evicted = tree().evicted_tokens();
  stats.held = tree().held_tokens();
  stats.bytes = tree().pages_ever_used() * page_bytes_;
  return stats;
}

KvCache::Run::~Run() {
  const std::scoped_lock lock(cache_->mutex_);
  if (std::optional<PageTree>& tree = cache_->tree_) tree->release(pins_, committed_);
}

void KvCache::read_starts(std::span<RowStart> rows, PageTree::Pins& pins, PagePlan& pages) {
  std::vector<int32_t>& table = pages.block_table;
  // Rows with the same start must name the same parent, or they could share no token after it.
  std::map<std::pair<int32_t, size_t>, int32_t> parents;
  for (RowStart& row : rows) {
    const size_t first_entry = table.size();
    row.cached = tree().read(row.ids.first(row.reusable), pins, table);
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

void KvCache::Run::read(std::span<RowStart> rows, PagePlan& pages) {
  const std::scoped_lock lock(cache_->mutex_);
  cache_->read_starts(rows, pins_, pages);
}

void KvCache::Run::write(std::span<const RowStart> rows, const TokenPlan& plan,
                         PageTree::Ids prefix, PagePlan& pages) {
  const std::scoped_lock lock(cache_->mutex_);
  cache_->admission_.begin_run();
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
      const AdmissionFilter::Seen seen = cache_->admission_.note(row.ids.first(firm), row.cached);
      protect = std::max(if_gains(1, common_length(row.ids, prefix)),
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
