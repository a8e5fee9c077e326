// Writes keys and values into 16-bit pages (kv_pages.h): the cache's, and those in which a task
// stages the tokens of the run. Both get the same bits, so a result owes nothing to the cache.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstring>

#include "kernels/common/attention/job.h"

namespace amx::AMX_BACKEND {

// A key or a value in 16 bits, with zeros up to a whole step.
struct RoundedRow {
  const std::byte* data;
  float scale = 1;
};

// It is made for one head of one row, and may use `room` for its result.
template <class Rounding>
concept RowRounding =
    std::constructible_from<Rounding, Scratch&, const HeadPath&> &&
    requires(const Rounding rounding, HeadRow row, bool is_value, std::byte* room) {
      { rounding(row, is_value, room) } -> std::same_as<RoundedRow>;
    };

// It touches no byte of another slot, which another run may be writing.
inline AMX_KERNEL void copy_slots(const std::byte* from, std::byte* to, PageLayout layout,
                                  Range slots) {
  const auto copy_words = [=](size_t offset, size_t count) {
    for_each_slot(count, [=](auto at) {
      at.store(at.load(reinterpret_cast<const float*>(from + offset)),
               reinterpret_cast<float*>(to + offset));
    });
  };
  for (const size_t scales : {PageLayout::kKeyScales, PageLayout::kValueScales})
    copy_words(scales + slots.begin * sizeof(float), slots.size());

  for (size_t first = slots.begin; first < slots.end;) {
    const Range in_tile = slots.piece(first, kTileColumns - first % kTileColumns);
    for (size_t step = PageLayout::kKeys; step < layout.values(); step += kStepBytes) {
      for (size_t word = 0; word < kTileRows; ++word)
        copy_words(step + word * kTileRowBytes + offset_in_step(first), in_tile.size());
    }
    first = in_tile.end;
  }

  // Two tokens share each word of the values.
  const Range pairs{ceil_div(slots.begin, 2), slots.end / 2};
  for (size_t tile = layout.values(); tile < layout.bytes(); tile += kTileBytes) {
    const auto copy_halves = [&](size_t slot) {
      const size_t first = tile + slot / 2 * kTileRowBytes + slot % 2 * sizeof(uint16_t);
      for (size_t at = first; at < first + kTileRowBytes; at += sizeof(uint32_t))
        std::memcpy(to + at, from + at, sizeof(uint16_t));
    };
    if (slots.begin % 2 != 0) copy_halves(slots.begin);
    copy_words(tile + pairs.begin * kTileRowBytes, pairs.size() * kTileColumns);
    if (slots.end % 2 != 0) copy_halves(slots.end - 1);
  }
}

template <RowRounding Rounding>
class PageWriter {
 public:
  PageWriter(Scratch& scratch, const HeadPath& head, const Rounding& rounding)
      : head_(head),
        rounding_(rounding),
        row_bytes_(head.layout().channels() * sizeof(uint16_t)),
        zeros_(scratch.take<std::byte>((1 + kPageTokens) * row_bytes_)) {
    std::memset(zeros_, 0, row_bytes_);
  }

  // The path's tokens from `first` on, which is a page's first, and before `end`.
  void stage(size_t first, size_t end, std::byte* page) const {
    const size_t count = std::min(kPageTokens, end - first);
    const size_t cached = first < kExactTokens ? 0 : std::max(first, head_.path.cached()) - first;
    write(first, {cached, count}, page);
    if (cached > 0) copy_slots(head_.cached_page(first), page, head_.layout(), {0, cached});
  }

  // The other slots become zeros.
  AMX_KERNEL void write(size_t first, Range slots, std::byte* page) const {
    const std::byte* rows[kPageTokens];
    for (const bool is_value : {false, true}) {
      auto* scales = reinterpret_cast<float*>(
          page + (is_value ? PageLayout::kValueScales : PageLayout::kKeyScales));
      std::fill_n(rows, kPageTokens, zeros_);
      std::fill_n(scales, kPageTokens, 0.0F);
      head_.for_each_row(
          {first + slots.begin, first + slots.end}, is_value, [&](size_t index, HeadRow given) {
            const size_t slot = index - first;
            const RoundedRow row = rounding_(given, is_value, zeros_ + (1 + slot) * row_bytes_);
            rows[slot] = row.data;
            scales[slot] = row.scale;
          });
      is_value ? place_values(rows, page + head_.layout().values())
               : place_keys(rows, slots, page + PageLayout::kKeys);
    }
  }

 private:
  void place_keys(const std::byte* const* rows, Range slots, std::byte* steps) const {
    for (size_t offset = 0, end = row_bytes_; offset < end; offset += kVectorBytes) {
      const size_t word = offset / sizeof(uint32_t);
      std::byte* top = steps + word / kTileRows * kStepBytes + word % kTileRows * kTileRowBytes;
      for (size_t key = 0; key < kPageTokens; key += kLanes) {
        Floats square[kLanes];
        unrolled<kLanes>([&](auto i) { square[i] = load_as(kF32, rows[key + i] + offset); });
        if (key < slots.end && key + kLanes > slots.begin) transpose(square);
        unrolled<kLanes>(
            [&](auto i) { store_bytes(square[i], top + i * kTileRowBytes + offset_in_step(key)); });
      }
    }
  }

  void place_values(const std::byte* const* rows, std::byte* steps) const {
    for (size_t offset = 0, end = row_bytes_; offset < end; offset += kVectorBytes) {
      const size_t channel = offset / sizeof(uint16_t) % kPanelColumns;
      std::byte* to = steps + offset / kTileRowBytes * kStepBytes;
      for (size_t key = 0; key < kPageTokens; key += 2, to += kTileRowBytes) {
        const auto even = load_as(kU16, rows[key] + offset);
        const auto odd = load_as(kU16, rows[key + 1] + offset);
        store_bytes(hn::InterleaveWholeLower(kU16, even, odd), to + offset_in_step(channel));
        store_bytes(hn::InterleaveWholeUpper(kU16, even, odd),
                    to + offset_in_step(channel + kLanes));
      }
    }
  }

  const HeadPath& head_;
  const Rounding& rounding_;
  size_t row_bytes_;
  std::byte* zeros_;  // and then the room for each slot
};

// Keeps some consecutive tokens of the path in the cache.
template <RowRounding Rounding>
void store_tokens(const HeadPath& head, std::span<const TokenStore> stores) {
  const PageLayout layout = head.layout();
  const auto page = [&](size_t store) {
    return head.job.spec.pages.head(stores[store].page, head.kv_head);
  };
  const size_t first = head.path.index_of(stores.front().token);
  size_t store = 0;
  for (; store < stores.size() && first + store < kExactTokens; ++store) {
    for (const bool is_value : {false, true}) {
      auto* to = reinterpret_cast<float*>(page(store) +
                                          layout.exact_row(slot_of(first + store), is_value));
      head.row(first + store, is_value).copy_to(to, layout.head_size);
    }
  }
  if (store == stores.size()) return;

  Scratch scratch;
  const Rounding rounding(scratch, head);
  const PageWriter writer(scratch, head, rounding);
  auto* staged = scratch.take<std::byte>(layout.bytes());
  while (store < stores.size()) {
    const size_t slot = slot_of(first + store);
    const Range slots = Range{0, kPageTokens}.piece(slot, stores.size() - store);
    const bool is_whole = slots.size() == kPageTokens;
    writer.write(first + store - slot, slots, is_whole ? page(store) : staged);
    if (!is_whole) copy_slots(staged, page(store), layout, slots);
    store += slots.size();
  }
}

inline void copy_pages(const AttentionSpec& spec, std::span<const PageCopy> copies) {
  const PageLayout layout{spec.heads.size};
  for (const auto& [from, to, end] : copies) {
    for (size_t head = 0; head < spec.heads.keys; ++head) {
      const std::byte* source = spec.pages.head(from, head);
      std::byte* target = spec.pages.head(to, head);
      if (static_cast<size_t>(end) >= kExactTokens) {
        copy_slots(source, target, layout, {0, slot_of(end)});
        continue;
      }
      for (const size_t rows : {layout.exact_row(0, false), layout.exact_row(0, true)})
        std::memmove(target + rows, source + rows, layout.exact_row(slot_of(end), false));
    }
  }
}

}  // namespace amx::AMX_BACKEND
