// The steps around every family's forward kernel: appending before it, and split-K's merge after.
#pragma once

#include "host/plan.h"

namespace fa {

ForwardParams forward_params(const ForwardCall& call);

NewRows new_rows(const ForwardCall& call);
// If the call appends, launches that. With RoPE, `params` then reads a rotated copy of q.
void plan_append(const ForwardCall& call, ForwardParams& params, Plan& plan);

// Whether a few queries meet more keys: at most so many rows for each KV head.
bool decodes(const ForwardCall& call, int most_rows);
// The most keys that one sequence's queries can see.
int visible_keys(const ForwardCall& call);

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
// Launches a kernel that has a block for each job of params.schedule, and splits the keys if that
// may pay. An SM holds `resident` such blocks.
void plan_block_launch(const ForwardCall& call, const Entry& kernel, int resident,
                       ForwardParams& params, Plan& plan);
void plan_merge(const ForwardCall& call, ForwardParams params, Plan& plan);

}  // namespace fa
