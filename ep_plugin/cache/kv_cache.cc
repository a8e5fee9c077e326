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

// Sizes saturate here, so that absurd heads leave no room instead of wrapping around.
constexpr size_t kMostBytes = std::numeric_limits<size_t>::max() / 4;

// A growing row needs two states as it enters a chunk.
constexpr size_t kStatesOfRow = 2;
// A conversation's next turn often spells the last tokens of this one's prompt in another way.
constexpr size_t kPromptTail = 8;

// What follows a row's first wanted token is a guess, or a label.
size_t firm_length(const RowStart& row) { return std::min(row.ids.size(), row.reusable + 1); }

}  // namespace

KvCache::~KvCache() {
  if (!memory_.empty()) munmap(memory_.data(), memory_.size());
}

size_t KvCache::add_layers(const Heads& heads, size_t count) {
  const std::scoped_lock lock(mutex_);
  require(!tree_, "the key-value cache is in use by another session");
  layers_.insert(layers_.end(), count, {heads});
  return layers_.size() - count;
}

size_t KvCache::add_layers(const RecurrenceShape& shape, size_t count) {
  const std::scoped_lock lock(mutex_);
  require(!tree_, "the key-value cache is in use by another session");
  for (size_t i = 0; i < count; ++i) {
    state_offsets_.push_back(state_bytes_);
    state_bytes_ = std::min(state_bytes_ + shape.state_bytes(), kMostBytes);
  }
  return state_offsets_.size() - count;
}

void KvCache::add_planner(const PlanRules& rules, size_t prefix) {
  const std::scoped_lock lock(mutex_);
  // With two, equal ids would not mean equal keys.
  model_can_reuse_ = ++planners_ == 1 && rules.can_reuse();
  least_pages_ = pages_for(prefix);
}

void KvCache::lay_out_page() {
  for (Layer& layer : layers_) {
    layer.offset = page_bytes_;
    const size_t head_bytes = PageLayout{layer.heads.size}.bytes();
    const size_t bytes = layer.heads.keys * std::min(head_bytes, kMostBytes / layer.heads.keys);
    page_bytes_ = std::min(page_bytes_ + bytes, kMostBytes);
  }
}

// At most three quarters of the budget, one for every four pages, and as many as are quick to
// search.
size_t KvCache::count_states() const {
  constexpr size_t kMostStates = 256;
  if (!is_recurrent()) return 0;
  const size_t count =
      std::min({budget_bytes_ / 4 * 3 / state_bytes_,
                budget_bytes_ / 4 / (state_bytes_ / 4 + page_bytes_), kMostStates});
  return count >= kStatesOfRow ? count : std::min<size_t>(least_pages_, 1);
}

// The first use settles the capacity, and reserves addresses. Memory follows as pages are written.
PageTree& KvCache::tree() {
  if (tree_) return *tree_;
  lay_out_page();
  constexpr size_t kMostPages = std::numeric_limits<int32_t>::max();
  size_t pages = 0;
  size_t states = 0;
  if (model_can_reuse_ && !layers_.empty()) {
    states = count_states();
    const size_t left = budget_bytes_ - std::min(budget_bytes_, states * state_bytes_);
    pages = std::clamp(left / page_bytes_, least_pages_, kMostPages);
    pages = is_recurrent() && states == 0 ? 0 : std::min(pages, kMostBytes / page_bytes_);
  }
  if (pages > 0) {
    const size_t bytes = pages * page_bytes_ + states * state_bytes_;
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(memory != MAP_FAILED, "cannot reserve ", bytes,
            " bytes of addresses for the key-value cache: lower its budget");
    madvise(memory, bytes, MADV_HUGEPAGE);
    memory_ = {static_cast<std::byte*>(memory), bytes};
    states_ = StatePool(states);
  }
  return tree_.emplace(pages);
}

KvPages KvCache::layer(size_t number) {
  const std::scoped_lock lock(mutex_);
  const size_t pages = tree().capacity();
  const auto [heads, offset] = layers_[number];
  return {pages > 0 ? memory_.data() + offset : nullptr, pages, page_bytes_, {heads.size}};
}

States KvCache::states(size_t layer) {
  const std::scoped_lock lock(mutex_);
  const size_t offset = tree().capacity() * page_bytes_ + state_offsets_[layer];
  const size_t count = states_.capacity();
  return {count > 0 ? memory_.data() + offset : nullptr, count, state_bytes_};
}

PageTree::Ids KvCache::read_prefix(PageTree::Ids prefix, std::span<RowStart> rows,
                                   PagePlan& pages) {
  const std::scoped_lock lock(mutex_);
  if (tree().capacity() == 0) return {};
  if (holds_prefix()) {
    Pins pins;
    read_starts(rows, pins, pages);
    release(pins, true);  // Nothing would evict these pages.
    return {};
  }
  if (prefix_pins_.pages.empty()) {
    std::vector<int32_t> tokens(prefix.size());
    std::iota(tokens.begin(), tokens.end(), 0);
    tree().write({prefix, prefix.size(), prefix.size(), tokens}, prefix_pins_.pages, prefix_plan_);
    states_.write({prefix, prefix.size(), StatePool::Rank::kFork, tokens}, prefix_pins_.states,
                  prefix_plan_.state_stores);
  }
  pages = prefix_plan_;
  return prefix;
}

void KvCache::prefix_stored_in(size_t layers) {
  const std::scoped_lock lock(mutex_);
  layers_with_prefix_ += layers;
  if (holds_prefix()) release(prefix_pins_, true);
}

size_t KvCache::find(PageTree::Ids ids) {
  const std::scoped_lock lock(mutex_);
  const size_t paged = tree().find(ids);
  return is_recurrent() ? states_.find(ids.first(paged)).tokens : paged;
}

KvCache::Stats KvCache::stats() {
  const std::scoped_lock lock(mutex_);
  Stats stats = stats_;
  stats.capacity = tokens_in(tree().capacity());
  stats.rows = is_recurrent() ? states_.capacity() / kStatesOfRow : tree().capacity();
  stats.evicted = tree().evicted_tokens();
  stats.held = tree().held_tokens();
  stats.bytes = tree().pages_ever_used() * page_bytes_ + states_.ever_used() * state_bytes_;
  return stats;
}

KvCache::Run::~Run() {
  const std::scoped_lock lock(cache_->mutex_);
  cache_->release(pins_, committed_);
}

void KvCache::release(Pins& pins, bool written) {
  if (tree_) tree_->release(pins.pages, written);
  states_.release(pins.states, written);
}

void KvCache::read_starts(std::span<RowStart> rows, Pins& pins, PagePlan& pages) {
  std::vector<int32_t>& table = pages.block_table;
  // Rows with the same start must name the same parent, or they could share no token after it.
  std::map<std::pair<int32_t, size_t>, int32_t> parents;
  for (RowStart& row : rows) {
    const size_t first_entry = table.size();
    const PageTree::Ids ids = row.ids.first(row.reusable);
    StatePool::Found found{ids.size()};
    if (is_recurrent()) {
      row.paged = tree().find(ids);
      found = states_.read(ids.first(row.paged), pins.states);
    }
    row.cached = tree().read(ids, found.tokens, pins.pages, table);
    row.paged = std::max(row.paged, row.cached);
    if (row.cached == 0) continue;
    const auto [known, is_new] =
        parents.try_emplace({table.back(), row.cached}, parent_for_start(pages.starts.size()));
    row.parent = known->second;
    if (is_new) {
      pages.starts.push_back(
          {static_cast<int32_t>(row.cached), static_cast<int32_t>(first_entry), found.state});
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
  std::vector<std::pair<size_t, size_t>> forks;  // a row, and a length that others may share
  for (size_t index = 0; index < rows.size(); ++index) {
    const RowStart& row = rows[index];
    cache_->stats_.hits += row.cached;
    cache_->stats_.misses += row.length - row.cached;

    const auto if_gains = [&](size_t least, size_t length) {
      return length >= row.cached + least ? length : 0;
    };
    const size_t firm = firm_length(row);
    size_t kept = row.ids.size();
    size_t protect = kept;
    if (keep_ == Keep::kAll) {
      keep_tips(row, plan.tokens_of(index), pages);
      if (row.paged < kept) forks.emplace_back(index, if_gains(kLeastRepeated, row.paged));
      if (kPromptTail < row.reusable && row.reusable < kept)
        forks.emplace_back(index, row.reusable - kPromptTail);
    } else {
      const AdmissionFilter::Seen seen = cache_->admission_.note(row.ids.first(firm), row.cached);
      protect = std::max(if_gains(1, common_length(row.ids, prefix)),
                         if_gains(kLeastRepeated, std::max(seen.in_earlier_run, row.paged)));
      forks.emplace_back(index, std::min(protect, row.reusable));
      kept = std::max({protect, if_gains(kLeastRepeated, seen.in_this_run),
                       keep_ == Keep::kNew ? if_gains(kLeastNew, firm) : 0});
    }
    if (kept <= row.cached) continue;
    const size_t overflow = cache_->tree().write(
        {row.ids.first(kept), protect, firm, plan.tokens_of(index).first(kept - row.cached)},
        pins_.pages, pages);
    if (keep_ == Keep::kAll) cache_->stats_.overflow += overflow;
  }
  // After all the tips, and not so many that one run would push out everything else.
  const size_t most = pages.state_stores.size() + ceil_div(cache_->states_.capacity(), 4);
  for (const auto& [index, length] : forks) {
    if (pages.state_stores.size() < most)
      keep_state(rows[index], plan.tokens_of(index), length, StatePool::Rank::kFork, pages);
  }
}

// The state of the row's last firm token also takes the guesses in its chunk. Those in the next
// chunk get a spare one, so that a row can go on from wherever its draft turns out to be wrong.
void KvCache::Run::keep_tips(const RowStart& row, std::span<const int32_t> tokens,
                             PagePlan& pages) {
  using enum StatePool::Rank;
  if (!cache_->is_recurrent()) return;
  const size_t firm = firm_length(row);
  const size_t tip = std::min(row.ids.size(), round_up(firm, kChunkTokens));
  const StatePool::Rank rank = row.paged == row.ids.size() ? kRepeatedTip : kTip;
  if (!keep_state(row, tokens, tip, rank, pages)) {
    cache_->stats_.overflow += tip - row.cached;
    return;
  }
  cache_->states_.retire(row.ids.first(firm), row.cached, rank);
  if (tip < row.ids.size())
    keep_state(row, tokens, std::min(row.ids.size(), tip + kChunkTokens), kSpare, pages);
}

// Of the row's first `length` tokens. Returns false if there is no room.
bool KvCache::Run::keep_state(const RowStart& row, std::span<const int32_t> tokens, size_t length,
                              StatePool::Rank rank, PagePlan& pages) {
  if (length <= row.cached) return true;
  return cache_->states_.write(
      {row.ids.first(length), firm_length(row), rank, tokens.first(length - row.cached)},
      pins_.states, pages.state_stores);
}

}  // namespace amx
