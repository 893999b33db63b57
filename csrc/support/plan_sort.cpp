#include "support/plan_sort.h"

#include <algorithm>
#include <cmath>

#include "support/plan_forward.h"
#include "support/sort_params.h"

namespace fa {
namespace {

// The longest of a batch of documents is up to about so many times their mean.
constexpr int kUsualSkew = 8;
// A batch of sentences repays a sort with less skew, in the backward of narrow heads without GQA.
constexpr int kSentenceMean = 128, kSentenceSkew = 4;
// Below so many heads of sequences for each SM, even a poor plan wastes less than the sort costs.
constexpr int kFewestUnits = 8;
// The most queries that the decode kernel may get. It balances any lengths itself.
constexpr int kFewQueries = 48;
// Above this mean, short sequences are too small a part of the work for a launch of their own.
constexpr int kLargestShortMean = 256;
// A length for which the planners' choices are not far wrong at any other that is not short.
constexpr int kMiddleLength = 1024;

double mean_length(const Call& call) {
  const Pass& p = call.pass;
  return (double(p.queries.rows) + p.keys.rows) / 2 / p.batch;
}

// The short kernels' tile follows the mean, and a sequence should fill only a few of them.
int longest_short(const Call& call) { return mean_length(call) <= 16 ? 64 : 128; }

bool is_skewed(const Call& call, int skew) {
  const Pass& p = call.pass;
  const auto skewed = [&](const Axis& axis, int longest) {
    return axis.offsets && int64_t{longest} * p.batch >= int64_t{skew} * axis.rows;
  };
  return skewed(p.queries, call.longest_q) && skewed(p.keys, call.longest_k) &&
         call.longest_q > kFewQueries && !call.has(kPages | kIndices) &&
         int64_t{p.batch} * p.heads >= kFewestUnits * call.multiprocessors;
}

// The call takes the sequences that have these ranks, and each has more than so many rows.
void take(Call& call, const SortParams& sort, Rank* SortedAxis::* ranks, int64_t fewest_rows) {
  Pass& p = call.pass;
  p.queries.offsets = sort.queries.offsets, p.queries.ranks = sort.queries.*ranks;
  p.keys.offsets = sort.keys.offsets, p.keys.ranks = sort.keys.*ranks;
  const int64_t most = (int64_t{p.queries.rows} + p.keys.rows) / (fewest_rows + 1);
  call.packed_sequences = int(std::min<int64_t>(call.packed_sequences, most + 1));
}

}  // namespace

// The kernel that splits keys passes over empty sequences too.
bool sorting_pays(const ForwardCall& call) {
  return is_skewed(call, kUsualSkew) && !may_split(call);
}
bool sorting_pays(const BackwardCall& call) {
  const Pass& p = call.pass;
  const bool narrow = std::max(p.head_dim, p.value_dim) <= 64 && p.group.value == 1;
  return is_skewed(call, narrow && mean_length(call) <= kSentenceMean ? kSentenceSkew : kUsualSkew);
}

bool assume_short(Call& call) {
  const double mean = mean_length(call);
  const bool mixed = std::max(call.longest_q, call.longest_k) > longest_short(call);
  call.typical_length = call.longest_q = call.longest_k = int(std::min(std::ceil(mean), 64.));
  return mixed && mean <= kLargestShortMean;
}

void plan_sort(Call* shorts, Call& others, Plan& plan) {
  const int batch = others.pass.batch;
  const auto reserve = [&] {
    return SortedAxis{plan.arena.take<int>(batch + 1), plan.arena.take<Rank>(batch + 3),
                      shorts ? plan.arena.take<Rank>(batch + 3) : nullptr};
  };
  const SortParams sort{others.pass, reserve(), reserve(), shorts ? 2 * longest_short(others) : 0};
  plan.launches.push_back({support_kernel(Role::kSort), 1, sort});
  if (shorts) take(*shorts, sort, &SortedAxis::shorts, 0);
  take(others, sort, &SortedAxis::longs, sort.most_short_rows);
  others.typical_length = std::max<double>(kMiddleLength, 4 * mean_length(others));
}

}  // namespace fa
