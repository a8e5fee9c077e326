// Which tokens each page of the cache holds, and which page is evicted next. A page's parent holds
// the tokens before it, so the pages of a row are a path from the root. Not thread-safe.
//
// Eviction is segmented LRU. A page is on probation until its tokens come back, and protected from
// then on. Pages on probation take at most a quarter of all, and never evict a protected one.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "kernels/kv_pages.h"
#include "kernels/plan.h"

namespace amx {

// Keeping fewer tokens than these would take a page, and copy half of one, to save little.
inline constexpr size_t kLeastRepeated = 8;

// What every layer of one run does with its pages and states.
struct PagePlan {
  std::vector<CachedStart> starts;
  std::vector<int32_t> block_table;
  std::vector<TokenStore> stores;
  std::vector<PageCopy> copies;
  std::vector<StateStore> state_stores;
};

class PageTree {
  struct Page;

 public:
  using Ids = std::span<const int64_t>;

  // The pages that one run reads or writes, parents first. They are not evicted until release().
  using Pins = std::vector<Page*>;

  struct Row {
    Ids ids;
    size_t protect = 0;  // So many of the first ids skip probation.
    size_t firm = 0;     // Ids past so many are guesses, to be overwritten unless a run reads them.
    // The run's tokens for the last ids, which read() did not find.
    std::span<const int32_t> tokens;
  };

  explicit PageTree(size_t capacity) : capacity_(capacity) {}
  PageTree(const PageTree&) = delete;
  PageTree& operator=(const PageTree&) = delete;

  // How many of the first ids could be read.
  size_t find(Ids ids) const;
  // The same, up to `most`, and pins their pages and appends them to the block table. Fewer ids
  // would not do for that: they may lead to a copy of a page that another run is still writing.
  size_t read(Ids ids, size_t most, Pins& pins, std::vector<int32_t>& block_table);
  // Plans the writes for those of the ids that are not here yet. Returns how many found no room.
  size_t write(const Row& row, Pins& pins, PagePlan& plan);
  // Others may read a run's writes only from now on, and only if every layer has made them.
  void release(Pins& pins, bool written) noexcept;

  size_t capacity() const { return capacity_; }
  size_t pages_ever_used() const { return pages_ever_used_; }
  size_t held_tokens() const { return held_tokens_; }
  size_t evicted_tokens() const { return evicted_tokens_; }

 private:
  struct InOrder {
    bool operator()(Ids a, Ids b) const { return std::ranges::lexicographical_compare(a, b); }
  };
  using Children = std::multimap<Ids, Page*, InOrder>;
  using Pages = std::list<Page>;

  struct Page {
    int32_t number = 0;
    std::array<int64_t, kPageTokens> ids = {};
    size_t size = 0;
    size_t ready = 0;  // The slots from here to `size` are still being written, by `writer`.
    size_t firm = 0;   // The slots from here on hold guesses that no run has read.
    const Pins* writer = nullptr;
    size_t pins = 0;
    bool is_protected = false;
    Page* parent = nullptr;
    Page* guessed = nullptr;  // the last child that began with a guess
    Children children;
    Children::iterator among_siblings;
    Pages::iterator in_list;
  };

  struct Match {
    Page* page = nullptr;  // null if no ids match
    size_t slots = 0;
  };

  static Match closest_child(const Page& parent, Ids ids);
  template <class Visit>
  size_t walk(Ids ids, size_t most, const Visit& visit) const;

  Page* add_page(Page& parent, bool is_protected);
  static void resize(Page& page, size_t size);
  void pin(Page& page, size_t slots, Pins& pins);
  void protect(Page& page);
  void remove(Page& page);
  void remove_descendants(Page& page);
  void remove_wrong_guess(Page& parent);
  Pages& list_of(const Page& page);

  size_t capacity_;
  Page root_;
  // Each page is in one of these. In the first two the least recently used comes first.
  Pages probation_;
  Pages protected_;
  Pages pinned_;
  Pages free_;
  size_t pages_on_probation_ = 0;  // pinned or not
  size_t pages_ever_used_ = 0;
  size_t held_tokens_ = 0;
  size_t evicted_tokens_ = 0;
};

}  // namespace amx
