// Attention in int16 for a few lanes, as in decoding, with the bits of Int16Attention.
//
// Memory bounds it. So the first step that meets a full page leaves it encoded in the cache, and
// later steps read only that, which is half the bytes. The vectors hold keys or channels, as so few
// queries would leave most of a vector idle. Integer sums may take any order, and the softmax takes
// its floats in the order of AttentionTask.
#pragma once

#include <cstring>
#include <numbers>
#include <optional>
#include <vector>

#include "kernels/common/int16_operands.h"
#include "kernels/common/integer_engine.h"

namespace amx::AMX_BACKEND {

// Some lanes of one KV head, in the order of their tokens.
template <class Instruction>
class Int16Decoding {
  static constexpr size_t kPages = kKeyBlock / kPageTokens;
  // The micro-kernel keeps the sums of kMr lanes and kNr vectors.
  static constexpr size_t kMr = 2;
  static constexpr size_t kNr = kLanes / 2;
  // A page's encoding depends on the channel balance. The first page cannot keep one, as rows that
  // share it may differ in the rest of the sample.
  static_assert(ChannelBalance::kSample == 2 * kPageTokens);

 public:
  static constexpr size_t kMostLanes = 32;

  // It adds to `declined` the lanes whose results are not good enough, if it writes them at all.
  Int16Decoding(const AttentionJob& job, const KeyPath& path, size_t kv_head,
                std::span<const Lane> lanes, const ChannelBalance& balance,
                std::vector<Lane>& declined)
      : job_(job),
        path_(path),
        kv_head_(kv_head),
        lanes_(lanes),
        reach_{round_down(path.visible_to(lanes.front().query).begin, kPageTokens),
               path.visible_to(lanes.back().query).end},
        balance_(balance),
        shape_{job.heads.size},
        page_words_(shape_.bytes(kPageTokens) / sizeof(int32_t)),
        token_encoder_(scratch_, shape_, balance),
        queries_(scratch_, shape_, balance, declined),
        staged_{shape_, kPageTokens, scratch_.take<std::byte>(shape_.bytes(kPageTokens))},
        own_pages_(scratch_.take<int32_t>(kPages * page_words_)),
        out_(scratch_.take<float>(round_up(lanes.size(), kMr) * shape_.channels)) {
    std::fill_n(out_, round_up(lanes.size(), kMr) * shape_.channels, 0.0F);
    std::fill_n(peak_, kMostLanes, kNoPeak);
  }

  void run() {
    if (!encode_queries()) return;
    for (size_t block = round_down(reach_.begin, kKeyBlock); block < reach_.end;
         block += kKeyBlock) {
      find_pages(block);
      attend<true>(block, 0);
      for (size_t lane = kMr; lane < lanes_.size(); lane += kMr) attend<false>(block, lane);
    }
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      const Floats share = splat(1 / total_[lane]);
      const float* from = out_ + lane * shape_.channels;
      float* to = job_.out.data + lanes_[lane].offset(job_);
      for_each_slot(shape_.size, [&](auto at) { at.store(load(from + at.index) * share, to); });
    }
  }

 private:
  using Sums = Ints[kNr][kMr];

  // An encoded page, in words: the keys' scales, the values' scales, the keys as
  // [pair of channels][key], and the values as [pair of keys][channel].
  static constexpr size_t kValueScales = kPageTokens;
  static constexpr size_t kKeys = 2 * kPageTokens;
  size_t values_in_page() const { return kKeys + shape_.key_words * kPageTokens; }

  template <bool kPrefetches>
  void attend(size_t block, size_t lane) {
    multiply_keys<kPrefetches>(lane);
    for (size_t row = 0; row < kMr; ++row) online_softmax(block, lane, row);
    multiply_values<kPrefetches>(lane);
  }

  AMX_KERNEL bool encode_queries() {
    auto* q = scratch_.take<float>(shape_.channels * kMostLanes);
    for (size_t i = 0; i < shape_.channels; ++i) {
      for (size_t lane = 0; lane < lanes_.size(); lane += kLanes)
        store(splat(0), q + i * kMostLanes + lane);
    }
    const float scale = job_.scale * std::numbers::log2e_v<float>;
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      const float* from = job_.q.data + lanes_[lane].offset(job_);
      for (size_t i = 0; i < shape_.size; ++i) q[i * kMostLanes + lane] = from[i] * scale;
    }
    return queries_.encode(q, lanes_);
  }

  std::optional<EncodedPage> place_in_cache(size_t first) const {
    return first > 0 ? path_.encoded_page(first, kv_head_) : std::nullopt;
  }

  // Where the block has no page within reach, another stands in: its keys are hidden.
  void find_pages(size_t block) {
    const Range keys{std::max(block, reach_.begin), std::min(block + kKeyBlock, reach_.end)};
    const size_t first = (keys.begin - block) / kPageTokens;
    const size_t end = ceil_div(keys.end - block, kPageTokens);
    for (size_t i = first; i < end; ++i)
      pages_[i] = find_or_encode(block + i * kPageTokens, own_pages_ + i * page_words_);
    for (size_t i = 0; i < kPages; ++i) {
      pages_[i] = pages_[std::clamp(i, first, end - 1)];
      const std::optional<EncodedPage> next = place_in_cache(block + kKeyBlock + i * kPageTokens);
      next_pages_[i] = next ? next->words() : pages_[i];
      if (next) next->prefetch_state();
      prefetch(next_pages_[i]);
      prefetch(next_pages_[i] + kValueScales);
    }
  }

  const int32_t* find_or_encode(size_t first, int32_t* own) const {
    const std::optional<EncodedPage> kept = place_in_cache(first);
    if (kept && kept->is_ready()) return kept->words();
    const bool keeps = kept && kept->claim();
    int32_t* page = keeps ? kept->words() : own;
    encode(first, page);
    if (keeps) kept->publish();
    return page;
  }

  AMX_KERNEL void encode(size_t first, int32_t* page) const {
    const int16::Tokens tokens = staged_;
    const Range keys{first, std::min(first + kPageTokens, reach_.end)};
    token_encoder_.encode(HeadKeys::of(job_, path_, keys, kv_head_), kPageTokens, tokens);
    std::memcpy(page, tokens.key_scales(), kPageTokens * sizeof(float));
    std::memcpy(page + kValueScales, tokens.value_scales(), kPageTokens * sizeof(float));
    for (size_t key = 0; key < kPageTokens; key += kLanes) {
      for (size_t word = 0; word < tokens.shape.key_words; word += kLanes) {
        Floats square[kLanes];
        unrolled<kLanes>([&](auto i) { square[i] = floats_at(tokens.key_word(key + i, word)); });
        transpose(square);
        int32_t* to = page + kKeys + word * kPageTokens + key;
        unrolled<kLanes>(
            [&](auto i) { int16::put(hn::BitCast(kI32, square[i]), to + i * kPageTokens); });
      }
    }
    int32_t* to = page + values_in_page();
    for (size_t key = 0; key < kPageTokens; key += 2) {
      for (size_t channel = 0; channel < tokens.shape.channels; channel += kLanes, to += kLanes)
        int16::put(int16::get(tokens.value_word(key, channel)), to);
    }
  }

  static HWY_INLINE Floats floats_at(const int32_t* words) {
    return load_as(kF32, reinterpret_cast<const std::byte*>(words));
  }

  // Both GEMMs read a block's pages side by side, and prefetch the same place in the next block's.
  // Pages lie far apart, and one after the other they would come at half the memory's speed.
  template <bool kPrefetches>
  static HWY_INLINE void multiply_add(Ints (&sums)[kMr], const int32_t* column,
                                      const int32_t* later, Ints first_lane, Ints second_lane) {
    if (kPrefetches) prefetch(later);
    const Ints words = int16::get(column);
    Instruction::multiply_add(sums[0], first_lane, words);
    Instruction::multiply_add(sums[1], second_lane, words);
  }

  template <bool kPrefetches>
  AMX_KERNEL void multiply_keys(size_t lane) {
    for (size_t first = 0; first < kKeyBlock; first += kNr * kLanes) {
      Sums sums = {};
      const int32_t* q = queries_.words() + lane;
      for (size_t at = kKeys; at < values_in_page(); at += kPageTokens, q += kMostLanes) {
#pragma GCC unroll 8
        for (size_t i = 0; i < kNr; ++i) {
          const size_t page = first / kPageTokens + i * kLanes / kPageTokens;
          const size_t place = at + i * kLanes % kPageTokens;
          multiply_add<kPrefetches>(sums[i], pages_[page] + place, next_pages_[page] + place,
                                    hn::Set(kI32, q[0]), hn::Set(kI32, q[1]));
        }
      }
#pragma GCC unroll 16
      for (size_t i = 0; i < kNr * kMr; ++i) {
        const size_t key = first + i / kMr * kLanes;
        store(hn::ConvertTo(kF32, in_register(sums[i / kMr][i % kMr])) *
                  floats_at(pages_[key / kPageTokens] + key % kPageTokens) *
                  splat(queries_.scales()[lane + i % kMr]),
              scores_[i % kMr] + key);
      }
    }
  }

  AMX_KERNEL void online_softmax(size_t block, size_t first_lane, size_t row) {
    const size_t lane = first_lane + row;
    const Range visible = path_.visible_to(lanes_[std::min(lane, lanes_.size() - 1)].query);
    float* scores = scores_[row];
    for (size_t key = block; key < std::min(visible.begin, block + kKeyBlock); ++key)
      scores[key - block] = kHidden;
    for (size_t key = std::max(visible.end, block); key < block + kKeyBlock; ++key)
      scores[key - block] = kHidden;

    const Floats old_peak = splat(peak_[lane]);
    Floats peak = old_peak;
    for (size_t key = 0; key < kKeyBlock; key += kLanes) peak = hn::Max(peak, load(scores + key));
    peak = hn::MaxOfLanes(kF32, peak);

    float terms[kKeyBlock];
    Floats largest = splat(int16::kTiny);
    for (size_t key = 0; key < kKeyBlock; key += kLanes) {
      const Floats term = exp2_coarse(load(scores + key) - peak);
      const Floats scaled =
          term * floats_at(pages_[key / kPageTokens] + kValueScales + key % kPageTokens);
      largest = hn::Max(largest, scaled);
      store(term, terms + key);
      store(scaled, scores + key);
    }
    float total = 0;
    float scaled_total = 0;
    for (size_t key = 0; key < kKeyBlock; key += 2) {
      total += terms[key] + terms[key + 1];
      scaled_total += scores[key] + scores[key + 1];
    }
    const Floats scale =
        int16::probability_scale(hn::MaxOfLanes(kF32, largest), splat(scaled_total));
    const Floats factor = splat(1) / scale;
    for (size_t key = 0; key < kKeyBlock; key += 2 * kLanes) {
      int16::put(int16::consecutive(load(scores + key), load(scores + key + kLanes), factor),
                 probabilities_[row] + key / 2);
    }

    const Floats decay = exp2_decay(old_peak - peak);
    probability_scales_[row] = hn::GetLane(scale);
    decay_[row] = hn::GetLane(decay);
    peak_[lane] = hn::GetLane(peak);
    total_[lane] = hn::GetLane(hn::MulAdd(splat(total_[lane]), decay, splat(total)));
  }

  template <bool kPrefetches>
  AMX_KERNEL void multiply_values(size_t lane) {
    const size_t channels = shape_.channels;
    for (size_t first = 0; first < channels; first += kNr * kLanes) {
      with_constant<kNr>((channels - first) / kLanes, [&](auto count) {
        constexpr size_t kCount = decltype(count)::value;
        Sums sums = {};
        for (size_t pair = 0; pair < kPageTokens / 2; ++pair) {
          const size_t at = values_in_page() + pair * channels + first;
#pragma GCC unroll 1
          for (size_t page = 0; page < kPages; ++page) {
            const size_t word = page * kPageTokens / 2 + pair;
#pragma GCC unroll 8
            for (size_t i = 0; i < kCount; ++i) {
              multiply_add<kPrefetches>(
                  sums[i], pages_[page] + at + i * kLanes, next_pages_[page] + at + i * kLanes,
                  hn::Set(kI32, probabilities_[0][word]), hn::Set(kI32, probabilities_[1][word]));
            }
          }
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < kCount * kMr; ++i) {
          const size_t channel = first + i / kMr * kLanes;
          const size_t row = i % kMr;
          float* to = out_ + (lane + row) * channels + channel;
          const Floats term = hn::ConvertTo(kF32, in_register(sums[i / kMr][row])) *
                              load(balance_.values() + channel) * splat(probability_scales_[row]);
          store(load(to) * splat(decay_[row]) + term, to);
        }
      });
    }
  }

  alignas(kCacheLine) float scores_[kMr][kKeyBlock] = {};

  const AttentionJob& job_;
  const KeyPath& path_;
  const size_t kv_head_;
  const std::span<const Lane> lanes_;
  const Range reach_;  // the part of the path that any lane sees
  const ChannelBalance& balance_;
  const int16::Shape shape_;
  const size_t page_words_;

  Scratch scratch_;
  int16::TokenEncoder token_encoder_;
  int16::QueryEncoder<kMostLanes> queries_;
  const int16::Tokens staged_;
  int32_t* own_pages_;  // for those that the cache cannot keep
  float* out_;          // [lane][channel]
  float peak_[kMostLanes] = {};
  float total_[kMostLanes] = {};

  // For the present block of keys, and kMr lanes.
  const int32_t* pages_[kPages] = {};
  const int32_t* next_pages_[kPages] = {};
  int32_t probabilities_[kMr][kKeyBlock / 2] = {};
  float probability_scales_[kMr] = {};
  float decay_[kMr] = {};
};

}  // namespace amx::AMX_BACKEND
