// The recurrent mixers: on trees of tokens against their plain recurrence, and from the cache.
#pragma once

#include <list>

#include "attention_check.h"
#include "cache/kv_cache.h"

namespace amx::check {

// Takes a row one place at a time, in double precision.
class PlainRecurrence {
  using Row = reference::Row;

 public:
  explicit PlainRecurrence(const RecurrenceSpec& spec)
      : spec_(&spec),
        window_(spec.shape.taps, Row(spec.shape.channels)),
        matrices_(spec.shape.outputs(), Row(spec.shape.key_size)) {}

  Row step(const Row& x) {
    const RecurrenceShape& shape = spec_->shape;
    const size_t channels = shape.channels;
    std::ranges::rotate(window_, window_.begin() + 1);
    Row mixed(channels);
    for (size_t i = 0; i < channels; ++i) {
      window_.back()[i] = shape.is_delta_rule() ? x[i] : x[i] * x[2 * channels + i];
      for (size_t tap = 0; tap < shape.taps; ++tap)
        mixed[i] += spec_->taps[tap][i] * window_[tap][i];
      mixed[i] = shape.is_delta_rule() ? silu(mixed[i]) : mixed[i] * x[channels + i];
    }
    if (!shape.is_delta_rule()) return mixed;
    Row out(shape.outputs());
    for (size_t head = 0; head < shape.value_heads; ++head) step_head(head, x, mixed, out);
    for (size_t i = 0; i < out.size(); ++i) out[i] *= silu(x[shape.inputs() + i]);
    return out;
  }

 private:
  static double silu(double x) { return reference::activate(Activation::kSilu, x); }
  static double dot(const Row& a, const Row& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  void step_head(size_t head, const Row& x, const Row& mixed, Row& out) {
    const auto [taps, channels, key_heads, heads, size, value_size] = spec_->shape;
    const auto unit = [&, size = size](size_t index) {
      Row row(mixed.data() + index * size, mixed.data() + (index + 1) * size);
      const double length = std::sqrt(dot(row, row) + 1e-6);
      for (double& value : row) value /= length;
      return row;
    };
    const Row query = unit(head * key_heads / heads);
    const Row key = unit(key_heads + head * key_heads / heads);
    const double strength = 1 / (1 + std::exp(-x[channels + head]));
    const double decay = std::pow(1 + std::exp(x[channels + heads + head] + spec_->step_bias[head]),
                                  -spec_->rates[head]);
    for (size_t i = head * value_size; i < (head + 1) * value_size; ++i) {
      Row& column = matrices_[i];
      for (double& value : column) value *= decay;
      const double update = strength * (mixed[2 * key_heads * size + i] - dot(key, column));
      for (size_t k = 0; k < size; ++k) column[k] += key[k] * update;
      out[i] = dot(query, column) / std::sqrt(size);
    }
    reference::normalise({&out[head * value_size], value_size}, spec_->norm);
  }

  const RecurrenceSpec* spec_;
  std::vector<Row> window_;
  std::vector<Row> matrices_;  // column by column
};

inline RecurrenceSpec draw_recurrence(Trial& trial, size_t most_channels) {
  const size_t taps = trial.between(1, kMostTaps);
  if (trial.between(0, 2) == 0) {
    const size_t channels = trial.size(most_channels);
    return {{taps, channels}, trial.random(taps, channels, 1 / std::sqrt(taps))};
  }
  const size_t key_heads = trial.between(1, 2);
  const size_t heads = key_heads * trial.between(1, 2);
  const auto shape = RecurrenceShape::of_delta_rule(
      taps, key_heads, heads, trial.size(most_channels / 2), trial.size(most_channels));
  // From heads that hardly forget to those that do so at once.
  float* rates = trial.random(1, heads, 3).data;
  for (float& rate : std::span(rates, heads)) rate = std::exp(rate - 1);
  return {.shape = shape,
          .taps = trial.random(taps, shape.channels, 1 / std::sqrt(taps)),
          .rates = rates,
          .step_bias = trial.random(1, heads).data,
          .norm = {trial.random(1, shape.value_size).data, kEpsilon / 100}};
}

inline void check_recurrence(Trial& trial) {
  const size_t tokens = trial.size(110);
  const RecurrenceSpec spec = draw_recurrence(trial, 80);
  const RandomTree tree(trial, tokens, 8, true, {});
  const Plan& plan = tree.plan;
  const RecurrenceJob job{trial.random(tokens, spec.shape.projected()), spec, plan,
                          trial.blank(tokens, spec.shape.outputs())};
  trial.run(job, {job.out});

  std::vector<PlainRecurrence> after;
  Trial::expect(job.out, 4 * kFp32Noise, [&](size_t token) {
    if (plan.is_padding(token)) return reference::Row(job.out.columns);
    const int32_t parent = plan.parents[token];
    after.push_back(parent >= 0 ? after[parent] : PlainRecurrence(spec));
    for (int32_t hole = parent >= 0 ? plan.columns[parent] + 1 : 0; hole < plan.columns[token];
         ++hole)
      after.back().step(reference::Row(job.x.columns));
    return after.back().step(reference::row_of(job.x, token));
  });
}

// Rows that grow, take back guesses and copy each other, in runs that overlap and may fail. Each
// token must get the bits that it gets without a cache.
class StateClient {
  static constexpr size_t kRows = 3;
  static constexpr size_t kLongest = 90;
  static constexpr PlanRules kRules{
      .vocab_size = 2, .max_length = kLongest, .pooling = Pooling::kMarked};

  struct Rows {
    int64_t ids[kRows][kLongest] = {};
    int64_t mask[kRows][kLongest] = {};
    int64_t marks[kRows][kLongest] = {};

    Batch batch() const {
      return {
          {ids[0], kRows, kLongest}, {mask[0], kRows, kLongest}, {}, {marks[0], kRows, kLongest}};
    }
  };

  struct Run {
    Run(const std::shared_ptr<KvCache>& cache, Keep keep, const Rows& given)
        : rows(given), use(cache, keep), starts(find_row_starts(rows.batch(), kRules)) {
      use.read(starts, pages);
      plan = plan_tokens(rows.batch(), kRules, starts);
      use.write(starts, plan, {}, pages);
    }

    Rows rows;
    KvCache::Run use;
    std::vector<RowStart> starts;
    PagePlan pages;
    TokenPlan plan;
  };

 public:
  explicit StateClient(Trial& trial)
      : trial_(trial),
        spec_(draw_recurrence(trial, 20)),
        words_(trial.random(2 * kLongest, spec_.shape.projected())),
        budget_(trial.between(3, 16) * (spec_.shape.state_bytes() + 4 * PageLayout{1}.bytes())),
        cache_(std::make_shared<KvCache>(budget_)) {
    cache_->add_planner(kRules);
    cache_->add_layers(Heads{1, 1, 1}, 1);
    cache_->add_layers(spec_.shape, 1);
    spec_.states = cache_->states(0);
  }

  void check() {
    std::list<Run> open;
    for (int step = 0; step < 40; ++step) {
      change_rows();
      open.emplace_back(cache_, static_cast<Keep>(std::min<size_t>(trial_.between(0, 5), 2)),
                        rows_);
      while (open.size() > trial_.between(0, 3) / 3) {
        const auto run = trial_.toss() ? open.begin() : std::prev(open.end());
        const size_t luck = trial_.between(0, 11);  // A run may fail before this layer, or after.
        if (luck > 0) compute(*run);
        if (luck > 1) run->use.commit();
        open.erase(run);
      }
    }
    const KvCache::Stats stats = cache_->stats();
    require(stats.hits > 0 && stats.bytes <= budget_, "it has ", stats.hits, " hits in ",
            stats.bytes, " bytes");
  }

 private:
  void change_rows() {
    for (size_t row = 0; row < kRows; ++row) {
      size_t& length = lengths_[row];
      if (row > 0 && trial_.between(0, 7) == 0)
        std::ranges::copy(rows_.ids[row - 1], rows_.ids[row]);
      const size_t kept =
          length - std::min(length, trial_.size(trial_.between(0, 9) > 0 ? 3 : kLongest));
      length = std::min(kLongest, kept + trial_.between(0, 12));
      const size_t marked = trial_.between(0, 5);
      for (size_t column = 0; column < kLongest; ++column) {
        if (column >= kept) rows_.ids[row][column] = trial_.between(0, 4) == 0;
        rows_.mask[row][column] = column < length;
        rows_.marks[row][column] = column < length && column + marked >= length;
      }
    }
  }

  void compute(const Run& run) const {
    const Batch batch = run.rows.batch();
    const TokenPlan whole = plan_tokens(batch, kRules, find_row_starts(batch, kRules));
    const std::vector<float> expected = results(whole, {});
    const std::vector<float> actual = results(run.plan, run.pages);
    const size_t width = spec_.shape.outputs();
    for (size_t row = 0; row < kRows; ++row) {
      size_t column = run.starts[row].cached;
      for (const int32_t token : run.plan.tokens_of(row)) {
        const float* wanted = &expected[whole.tokens_of(row)[column++] * width];
        require(std::equal(wanted, wanted + width, &actual[token * width]), "token ", column - 1,
                " of a row has other bits after ", run.starts[row].cached, " from the cache");
      }
    }
  }

  std::vector<float> results(const TokenPlan& plan, const PagePlan& pages) const {
    const size_t tokens = plan.ids.size();
    std::vector<float> x;
    for (size_t token = 0; token < tokens; ++token) {
      const size_t word = 2 * plan.columns[token] + plan.ids[token];
      x.insert(x.end(), words_[word], words_[word + 1]);
    }
    std::vector<float> out(tokens * spec_.shape.outputs());
    trial_.run_plainly(RecurrenceJob{{x.data(), tokens, words_.columns},
                                     spec_,
                                     {.parents = plan.parents,
                                      .columns = plan.columns,
                                      .starts = pages.starts,
                                      .state_stores = pages.state_stores},
                                     {out.data(), tokens, spec_.shape.outputs()}});
    return out;
  }

  Trial& trial_;
  RecurrenceSpec spec_;
  Matrix<const float> words_;  // what each id comes as, at each column
  size_t budget_;
  std::shared_ptr<KvCache> cache_;
  Rows rows_;
  size_t lengths_[kRows] = {};
};

inline void check_states(Trial& trial) { StateClient(trial).check(); }

}  // namespace amx::check
