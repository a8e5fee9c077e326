// Attention's two GEMMs in int16, at twice the rate of fp32. See attention_engine.h.
#pragma once

#include <vector>

#include "kernels/common/attention.h"
#include "kernels/common/fp32_attention.h"
#include "kernels/common/int16_decoding.h"
#include "kernels/common/int16_operands.h"
#include "kernels/common/integer_engine.h"

namespace amx::AMX_BACKEND {

// Instruction::multiply_add(sum, a, b) adds the dot products of the words of a and b.
template <class Instruction>
class Int16Attention {
  static constexpr size_t kMr = kLanes == 16 ? 8 : 4;
  static constexpr size_t kVectors = 3;

 public:
  static constexpr size_t kQueries = kVectors * kLanes;
  static constexpr size_t kKeyUnit = kMr;
  static constexpr size_t kChannelUnit = kLanes;
  static constexpr size_t kTaskLanes = 1024;

  // It adds to `declined` the lanes whose results are not good enough, if it writes them at all.
  Int16Attention(Scratch& scratch, size_t size, size_t most_keys, const ChannelBalance& balance,
                 std::vector<Lane>& declined)
      : balance_(balance),
        tokens_{{size}, round_up(most_keys, kLanes), nullptr},
        encoder_(scratch, tokens_.shape, balance),
        queries_(scratch, tokens_.shape, balance, declined) {
    tokens_.memory = scratch.take<std::byte>(tokens_.shape.bytes(tokens_.count));
  }

  bool set_queries(const float* q, std::span<const Lane> lanes) {
    return queries_.encode(q, lanes);
  }

  void stage(const HeadKeys& head, size_t count) const { encoder_.encode(head, count, tokens_); }

  AMX_KERNEL void multiply_keys(Range keys, size_t vectors, float* scores,
                                LanePrefetcher& prefetcher) const {
    const int16::Tokens tokens = tokens_;
    with_constant<kVectors>(vectors, [&](auto count) {
      for (size_t key = keys.begin; key < keys.end; key += kMr, scores += kMr * kQueries) {
        prefetcher();
        const float* scales = tokens.key_scales() + key;
        multiply<count>(tokens.key_word(key, 0), tokens.shape.key_words, 1, queries_.words(),
                        kQueries, tokens.shape.channels / 2,
                        [&](size_t row, size_t lane, Floats sum) {
                          store(sum * splat(scales[row]) * load(queries_.scales() + lane),
                                scores + row * kQueries + lane);
                        });
      }
    });
  }

  // Each value's scale is folded into its probabilities. Those of two keys take the place of the
  // first one's scores, which keeps a block in L1.
  Floats exponentiate(Range keys, size_t lane, Floats peak, float* scores) {
    const float* scales = tokens_.value_scales() + keys.begin;
    const size_t count = keys.size();
    scores += lane;
    Floats total = splat(0);
    Floats scaled_total = splat(0);
    Floats largest = splat(int16::kTiny);
    for (size_t key = 0; key < count; key += 2) {
      Floats a = exp2_coarse(load(scores + key * kQueries) - peak);
      Floats b = exp2_coarse(load(scores + (key + 1) * kQueries) - peak);
      total += a + b;
      a *= splat(scales[key]);
      b *= splat(scales[key + 1]);
      scaled_total += a + b;
      largest = hn::Max(largest, hn::Max(a, b));
      store(a, scores + key * kQueries);
      store(b, scores + (key + 1) * kQueries);
    }
    const Floats scale = int16::probability_scale(largest, scaled_total);
    store(scale, probability_scales_ + lane);
    const Floats factor = splat(1) / scale;
    for (float* even = scores; even < scores + count * kQueries; even += 2 * kQueries)
      store(hn::BitCast(kF32, int16::pair(load(even), factor, load(even + kQueries), factor)),
            even);
    return total;
  }

  AMX_KERNEL void multiply_values(Range keys, size_t vectors, const float* probabilities,
                                  float* out, const float* decay,
                                  LanePrefetcher& prefetcher) const {
    const int16::Tokens tokens = tokens_;
    with_constant<kVectors>(vectors, [&](auto count) {
      for (size_t channel = 0; channel < tokens.shape.channels;
           channel += kMr, out += kMr * kQueries) {
        prefetcher();
        const float* sizes = balance_.values() + channel;
        multiply<count>(tokens.value_word(keys.begin, channel), 1, kLanes, probabilities,
                        2 * kQueries, keys.size() / 2, [&](size_t row, size_t lane, Floats sum) {
                          float* to = out + row * kQueries + lane;
                          const Floats y =
                              sum * splat(sizes[row]) * load(probability_scales_ + lane);
                          store(decay != nullptr ? load(to) * load(decay + lane) + y : y, to);
                        });
      }
    });
  }

 private:
  // Calls finish(row, lane, sum) with the sum over k of words[row][k] * lanes[k][lane].
  template <size_t kCount>
  static void multiply(const int32_t* words, size_t row_stride, size_t depth_stride,
                       const auto* lanes, size_t lanes_stride, size_t depth, const auto& finish) {
    // Plain loops: through lambdas, GCC 12 keeps operands of the assembly in memory.
    Ints sums[kMr * kCount] = {};
#pragma GCC unroll 2
    for (size_t k = 0; k < depth; ++k, words += depth_stride, lanes += lanes_stride) {
#pragma GCC unroll 32
      for (size_t i = 0; i < kMr * kCount; ++i) {
        Instruction::multiply_add(
            sums[i], hn::Set(kI32, words[i / kCount * row_stride]),
            load_as(kI32, reinterpret_cast<const std::byte*>(lanes + i % kCount * kLanes)));
      }
    }
#pragma GCC unroll 32
    for (size_t i = 0; i < kMr * kCount; ++i)
      finish(i / kCount, i % kCount * kLanes, hn::ConvertTo(kF32, in_register(sums[i])));
  }

  const ChannelBalance& balance_;
  int16::Tokens tokens_;
  int16::TokenEncoder encoder_;
  int16::QueryEncoder<kQueries> queries_;
  float probability_scales_[kQueries] = {};
};

// Gives each lane to int16 if it can, and else to fp32. The choice depends on that query and its
// own row, and so not on the batch.
template <class Instruction>
struct AttentionInInt16 {
  using Prefill = Int16Attention<Instruction>;
  using Decoding = Int16Decoding<Instruction>;
  static constexpr size_t kTaskLanes = Prefill::kTaskLanes;

  static size_t encoded_page_bytes(size_t head_size) {
    return int16::Shape{head_size}.bytes(kPageTokens);
  }

  static void run(const AttentionJob& job, const KeyPath& path, size_t kv_head,
                  std::span<const Lane> lanes) {
    const auto lacks_sample = [&](Lane lane) {
      return job.causal ? path.index_of(lane.query) < ChannelBalance::kSample
                        : path.size() <= kFewKeys;
    };
    const size_t early = std::ranges::partition_point(lanes, lacks_sample) - lanes.begin();
    if (early > 0) AttentionIn<Fp32Attention>::run(job, path, kv_head, lanes.first(early));
    if (early == lanes.size()) return;

    Scratch scratch;
    const ChannelBalance balance(scratch, HeadKeys::of(job, path, {0, path.size()}, kv_head),
                                 job.heads.size, job.causal);
    std::vector<Lane> declined;
    lanes = lanes.subspan(early);
    if (job.pages.encoded_floats > 0 && lanes.size() <= Decoding::kMostLanes &&
        job.relative.buckets.empty()) {
      Decoding(job, path, kv_head, lanes, balance, declined).run();
    } else {
      AttentionTask<Prefill>(job, path, kv_head, lanes, balance, declined).run();
    }
    decline_overflows(job, lanes, declined);
    if (!declined.empty()) AttentionIn<Fp32Attention>::run(job, path, kv_head, declined);
  }

 private:
  static constexpr size_t kFewKeys = 64;  // These do not repay their rounding.

  // The scales overflow sooner than fp32 does: on a key far larger than the sample, or a huge
  // value. `declined` holds some of `lanes`, in their order, and stays so.
  static void decline_overflows(const AttentionJob& job, std::span<const Lane> lanes,
                                std::vector<Lane>& declined) {
    auto next = declined.begin();
    for (const Lane lane : lanes) {
      if (next != declined.end() && next->query == lane.query && next->head == lane.head) {
        ++next;
        continue;
      }
      const float* out = job.out.data + lane.offset(job);
      Floats zeros = splat(0);
      for_each_slot(job.heads.size, [&](auto at) { zeros += at.load(out) * splat(0); });
      if (!hn::AllTrue(kF32, zeros == splat(0))) next = declined.insert(next, lane) + 1;
    }
  }
};

}  // namespace amx::AMX_BACKEND
