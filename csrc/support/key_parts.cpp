#include "support/key_parts.h"

#include <algorithm>
#include <cmath>

namespace fa {
namespace {

// Times are counted in rows of queries that stream past one tile of keys.
constexpr double kWriting = 64, kAdding = 192;  // a job's dK and dV, with its start
// Zeroing and converting the sums: once, and for each tile that an SM has.
constexpr double kSums = 96, kTileSums = 256;
constexpr double kOnHopper = 1.5;  // its rows are faster, so each of those costs more of them
constexpr double kDqShare = 0.75;  // the kernel for dQ has three products for these four
constexpr int kMostQueryParts = 32;

class Load {
 public:
  Load(const BackwardCall& call, const Entry& kernel, bool beside_dq)
      : call_(call),
        step_(kernel.queries),
        beside_dq_(beside_dq),
        slowness_(kernel.family == FA_HOPPER ? kOnHopper : 1) {
    const Pass& p = call.pass;
    const Window& window = p.window;
    const double keys = std::max(call.typical_k(), 1.);
    const double sequences = p.keys.offsets ? p.keys.rows / keys : p.batch;
    const double reach = std::min<double>(double(window.left) + window.right,
                                          window.chunked ? window.chunk.value : kMaxLength);
    tiles_ = sequences * std::ceil(keys / kernel.keys) * p.kv_heads;
    queries_ = whole_steps(std::max(call.typical_q(), 1.));
    // The hint of a packed batch's longest may be loose.
    most_queries_ = std::max(whole_steps(std::sqrt(queries_ * call.longest_q)), queries_);
    most_seen_ = std::min(most_queries_, whole_steps(reach + kernel.keys));
    mean_seen_ =
        std::min({queries_, most_seen_, queries_ * call.keys_seen() / keys + kernel.keys / 2});
    blocks_ = call.multiprocessors * std::max(256 / kernel.threads, 1);
  }

  // With so many waves, the last one matters little.
  bool fills_gpu(const KeyParts& parts) const { return tiles_ * parts.count() >= 4 * blocks_; }
  int most_query_parts() const { return int(std::min<double>(queries_ / step_, kMostQueryParts)); }

  double time(const KeyParts& parts) const {
    const int group = call_.pass.group.value;
    const bool split = parts.count() > 1;
    const double each = whole_steps(queries_ / parts.queries),
                 end = slowness_ * (split ? kAdding : kWriting);
    const double longest =
        std::min(most_seen_, whole_steps(most_queries_ / parts.queries)) * (group / parts.group) +
        end;
    const double jobs = tiles_ * parts.group * std::ceil(mean_seen_ / each);
    const double work = tiles_ * group * mean_seen_ * (1 + kDqShare * beside_dq_) + jobs * end;
    // Short jobs go last, and fill the gaps that long ones leave.
    const double gaps = mean_seen_ < 0.75 * most_seen_ ? 0.05 : 0.25;
    const double waves = call_.uneven() || beside_dq_
                             ? std::max(work / blocks_ / longest + gaps, 1.)
                             : std::ceil(jobs / blocks_);
    // For a fixed order, each part has sums of its own.
    const int sums = split ? (call_.given.deterministic ? parts.group : 1) : 0;
    // More parts must gain more than this estimate can be wrong by.
    return (waves * longest + sums * slowness_ * (kSums + kTileSums * tiles_ / blocks_)) *
           std::pow(parts.count(), 0.05);
  }

 private:
  double whole_steps(double rows) const { return std::ceil(rows / step_) * step_; }

  const BackwardCall& call_;
  const int step_;
  const bool beside_dq_;
  const double slowness_;
  double tiles_, blocks_;
  double queries_, most_queries_;  // of a sequence
  double mean_seen_, most_seen_;   // of those, the ones that see a tile
};

}  // namespace

KeyParts key_parts(const BackwardCall& call, const Entry& kernel, const KeySplitting& splitting) {
  const int group = call.pass.group.value;
  const Load load(call, kernel, splitting.beside_dq);
  const int most_queries =
      splitting.queries && !call.given.deterministic ? load.most_query_parts() : 1;
  KeyParts best;
  double least = INFINITY;
  for (int heads = splitting.each_head ? group : 1; heads <= group; ++heads) {
    if (group % heads) continue;
    for (KeyParts parts{heads, 1}; parts.queries <= most_queries; ++parts.queries) {
      if (const double time = load.time(parts); time < least) best = parts, least = time;
      if (load.fills_gpu(parts)) break;
    }
    if (load.fills_gpu({heads, 1})) break;
  }
  return best;
}

}  // namespace fa
