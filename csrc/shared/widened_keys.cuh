// Which keys of an FP8 cache lie in the 16-bit copy that support/widen.cuh makes.
//
// A sequence has room there in proportion to its queries, so its place needs no prefix sum. The
// copy begins with the first key that any of its queries sees. What does not fit is left to the
// attention kernel, which widens it as it does where there is no copy.
#pragma once

#include "shared/mask.cuh"

namespace fa {

struct CopiedKeys {
  Span rows{};   // of the copy
  Range keys{};  // that tiles may cover; the end may lie past the rows, which then read as zeros

  CopiedKeys() = default;

  FA_DEVICE CopiedKeys(const ForwardParams& params, const Sequence& s) {
    const WidenedKeys& copy = params.widened;
    const Range seen = Band(params.pass, s).keys_of(Range{0, s.q.length});
    const int room = s.q.length < copy.fewest_queries ? 0 : s.q.length * copy.keys_per_query;
    rows = {s.q.batch, s.q.start * copy.keys_per_query, min(seen.size(), room)};
    keys = {seen.begin, 0 < seen.size() && seen.size() <= room ? INT32_MAX : seen.begin + room};
    if (rows.length == 0) keys = {};
  }
};

}  // namespace fa
