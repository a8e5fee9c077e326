#include "cache/page_tree.h"

#include <ranges>
#include <utility>

#include "cache/token_plan.h"

namespace amx {
namespace {

constexpr size_t kProbationShare = 4;

PageTree::Ids ids_of_page(PageTree::Ids ids, size_t first) {
  return ids.subspan(first, std::min(page_size_at(first), ids.size() - first));
}

}  // namespace

// In dictionary order, the longest match is one of the two neighbours.
PageTree::Match PageTree::closest_child(const Page& parent, Ids ids) {
  Match best;
  const auto consider = [&](const auto& child) {
    const size_t slots = common_length(ids, child.first);
    if (slots > best.slots) best = {child.second, slots};
  };
  const auto next = parent.children.upper_bound(ids);
  if (next != parent.children.begin()) consider(*std::prev(next));
  if (next != parent.children.end()) consider(*next);
  return best;
}

// Calls visit(page, slots) along the longest start of `ids` that is ready, up to `most` of them,
// and returns its length.
template <class Visit>
size_t PageTree::walk(Ids ids, size_t most, const Visit& visit) const {
  size_t found = 0;
  for (const Page* parent = &root_; found < most && slot_of(found) == 0;) {
    const auto [page, matching] = closest_child(*parent, ids_of_page(ids, found));
    if (page == nullptr || page->ready == 0) break;
    const size_t slots = std::min({matching, page->ready, most - found});
    visit(*page, slots);
    found += slots;
    parent = page;
  }
  return found;
}

size_t PageTree::find(Ids ids) const {
  return walk(ids, ids.size(), [](Page&, size_t) {});
}

size_t PageTree::read(Ids ids, size_t most, Pins& pins, std::vector<int32_t>& block_table) {
  return walk(ids, most, [&](Page& page, size_t slots) {
    pin(page, slots, pins);
    // Sharing a few first tokens with a page does not show that the rest of it comes back.
    if (slots >= std::min(page.size, kLeastRepeated)) protect(page);
    block_table.push_back(page.number);
  });
}

size_t PageTree::write(const Row& row, Pins& pins, PagePlan& plan) {
  const size_t first_computed = row.ids.size() - row.tokens.size();
  Page* parent = &root_;
  for (size_t first = 0; first < row.ids.size(); first += page_size_at(first)) {
    const Ids ids = ids_of_page(row.ids, first);
    auto [page, slots] = closest_child(*parent, ids);
    if (page != nullptr) {
      if (slots > page->ready && page->writer != &pins) break;  // Another run is writing them.
      pin(*page, slots, pins);
    }
    if (slots < ids.size()) {
      const bool rest_is_spare =
          page != nullptr &&
          (page->writer == nullptr ? slots == page->firm
                                   : page->writer == &pins && slots == page->size);
      if (rest_is_spare) {
        remove_descendants(*page);
        held_tokens_ -= page->ready - std::min(page->ready, slots);
        page->ready = std::min(page->ready, slots);
      } else {
        remove_wrong_guess(*parent);
        Page* fresh = add_page(*parent, first < row.protect);
        if (fresh == nullptr) return row.ids.size() - first - slots;
        pin(*fresh, slots, pins);
        if (page != nullptr)
          plan.copies.push_back({page->number, fresh->number, static_cast<int32_t>(first + slots)});
        page = fresh;
      }
      page->writer = &pins;
      page->firm = std::clamp(row.firm, first + slots, first + ids.size()) - first;
      if (page->firm == 0) parent->guessed = page;
      std::ranges::copy(ids, page->ids.begin());
      resize(*page, ids.size());
      for (size_t slot = slots; slot < ids.size(); ++slot)
        plan.stores.push_back({row.tokens[first + slot - first_computed], page->number});
    }
    if (first < row.protect) protect(*page);
    parent = page;
  }
  return 0;
}

// Children first, so that a row is evicted from its end.
void PageTree::release(Pins& pins, bool written) noexcept {
  for (Page* page : std::views::reverse(pins)) {
    if (page->writer == &pins) {
      if (!written) resize(*page, page->ready);
      held_tokens_ += page->size - page->ready;
      page->ready = page->size;
      page->firm = std::min(page->firm, page->size);
      page->writer = nullptr;
    }
    if (--page->pins > 0) continue;
    list_of(*page).splice(list_of(*page).end(), pinned_, page->in_list);
    if (page->size == 0) remove(*page);
  }
  pins.clear();
}

// Null if there is no room.
PageTree::Page* PageTree::add_page(Page& parent, bool is_protected) {
  const bool may_grow = is_protected || pages_on_probation_ < capacity_ / kProbationShare;
  if (!may_grow || (free_.empty() && pages_ever_used_ == capacity_)) {
    Pages& victims = is_protected && probation_.empty() ? protected_ : probation_;
    if (victims.empty()) return nullptr;
    const size_t held_before = held_tokens_;
    remove_descendants(victims.front());
    remove(victims.front());
    evicted_tokens_ += held_before - held_tokens_;
  }
  if (free_.empty()) {
    free_.emplace_back().number = static_cast<int32_t>(pages_ever_used_++);
    free_.back().in_list = free_.begin();
  }
  Page& page = free_.back();
  page.among_siblings = parent.children.emplace(Ids(), &page);
  page.parent = &parent;
  page.size = page.ready = page.firm = 0;
  page.is_protected = false;
  ++pages_on_probation_;
  probation_.splice(probation_.end(), free_, page.in_list);
  return &page;
}

// A page's ids are its key among its siblings, so it must find its place again.
void PageTree::resize(Page& page, size_t size) {
  auto entry = page.parent->children.extract(page.among_siblings);
  page.size = size;
  entry.key() = Ids(page.ids).first(size);
  page.among_siblings = page.parent->children.insert(std::move(entry));
}

// The run counts on the page's first `slots`.
void PageTree::pin(Page& page, size_t slots, Pins& pins) {
  pins.push_back(&page);
  pinned_.splice(pinned_.end(), list_of(page), page.in_list);
  ++page.pins;
  page.firm = std::max(page.firm, slots);
}

// Only while it is pinned.
void PageTree::protect(Page& page) {
  if (!std::exchange(page.is_protected, true)) --pages_on_probation_;
}

// Only a leaf that is not pinned.
void PageTree::remove(Page& page) {
  page.parent->children.erase(page.among_siblings);
  if (page.parent->guessed == &page) page.parent->guessed = nullptr;
  held_tokens_ -= page.ready;
  if (!page.is_protected) --pages_on_probation_;
  free_.splice(free_.end(), list_of(page), page.in_list);
}

// Without recursion, as a row may have thousands of pages.
void PageTree::remove_descendants(Page& page) {
  for (Page* at = &page; !page.children.empty();) {
    if (at->children.empty()) {
      remove(*std::exchange(at, at->parent));
    } else {
      at = at->children.begin()->second;
    }
  }
}

// No row matches a page that begins with a wrong guess, so none would overwrite it.
void PageTree::remove_wrong_guess(Page& parent) {
  Page* page = parent.guessed;
  if (page == nullptr || page->firm > 0 || page->pins > 0) return;
  remove_descendants(*page);
  remove(*page);
}

PageTree::Pages& PageTree::list_of(const Page& page) {
  return page.pins > 0 ? pinned_ : page.is_protected ? protected_ : probation_;
}

}  // namespace amx
