// The steps around every family's forward kernel: appending before it, and split-K's merge after.
#pragma once

#include "host/plan.h"

namespace fa {

ForwardParams forward_params(const ForwardCall& call);

// If the call appends, launches that. With RoPE, `params` then reads a rotated copy of q.
void plan_append(const ForwardCall& call, ForwardParams& params, Plan& plan);

// Whether a few queries meet more keys: at most so many rows for each KV head.
bool decodes(const ForwardCall& call, int most_rows);

// Makes room for so many parts, or for those that the caller asks for.
void reserve_partials(const ForwardCall& call, int64_t automatic, ForwardParams& params,
                      Plan& plan);
// Splits only what leaves SMs idle: few queries against many keys.
int64_t splits_for_tiles(const ForwardCall& call, const Entry& kernel, int fold);
void plan_merge(const ForwardCall& call, const ForwardParams& params, Plan& plan);

}  // namespace fa
