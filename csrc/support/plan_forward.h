// The steps around every family's forward kernel: appending before it, and split-K's merge after.
#pragma once

#include "plan/plan.h"

namespace fa {

ForwardParams forward_params(const ForwardCall& call);

// Launches the kernel that zeroes the counter from which blocks draw their jobs.
void plan_zero_counter(int* counter, Plan& plan);

NewRows new_rows(const ForwardCall& call);
// If the call appends, launches that. With RoPE, `params` then reads a rotated copy of q.
void plan_append(const ForwardCall& call, ForwardParams& params, Plan& plan);

// Whether so many tiles of this kernel read each key of an FP8 cache, that it is widened only once.
bool widens_ahead(const ForwardCall& call, const Entry& kernel);
// If so, launches that. `reader` is the attention kernel, and multiplies in `element`.
void plan_widening(const ForwardCall& call, const Entry& reader, fa_element element,
                   ForwardParams& params, Plan& plan);

// Keys that are read once should not push out what other kernels have left in L2. So up to this
// many, over the whole batch, are evicted first. A larger call streams a little faster without
// that.
int64_t most_evicted_keys(const ForwardCall& call);
// The policy for a cache whose keys each have one reader, as far as the host knows its lengths.
uint64_t streaming_policy(const ForwardCall& call);

void reserve_partials(const ForwardCall& call, int splits, int64_t rows, ForwardParams& params,
                      Plan& plan);
// Whether the keys of a kernel with tiles of queries may be worth splitting.
bool may_split(const ForwardCall& call);
// Launches the kernel that splits them for params.schedule, of which so many blocks run at once.
void plan_splits(const ForwardCall& call, const Entry& kernel, int blocks, ForwardParams& params,
                 Plan& plan);
// Gives every sequence the same number of parts, at most `most`, if they are short. Planning on the
// device takes as long as a few tiles, which is all that balance could gain on those.
bool fix_parts(const ForwardCall& call, const Entry& kernel, int most, ForwardParams& params,
               Plan& plan);
// If there are partial results: for so many sequences, or shares of the decode kernel.
void plan_merge(const ForwardCall& call, int splits, ForwardParams params, Plan& plan);

}  // namespace fa
