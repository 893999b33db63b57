// A validated call as the planners see it: plain facts, and the geometry that all families share.
#pragma once

#include "host/device.h"
#include "shared/elements.h"
#include "shared/features.h"
#include "shared/params.h"

namespace fa {

Tensor to_tensor(const fa_tensor& tensor, int element_bytes);
int checked_count(int64_t count);

// How one axis is cut into work.
struct Tiling {
  int rows;   // of a tile
  int heads;  // units of work on the same rows
  int rows_per_position = 1;
  bool reverse = false;
};

struct Call {
  Call(const fa_attention& attention, const fa_masks& masks, const Device& device,
       int64_t sm_margin);

  fa_element element() const { return fa_element(attention.element); }
  bool has(Features any) const { return features & any; }
  // Whether one tensor is given as both.
  bool k_is_v() const;
  // Of the indices: their heads, and the most keys that one row can name.
  int index_heads() const { return indices.head_stride ? pass.kv_heads : 1; }
  int named_keys() const { return indices.entries << indices.key_shift; }
  // Whether tiles differ in how much work they are.
  bool uneven() const;
  // Long sequences hold most of the work, so these lie above the mean.
  double typical_q() const;
  double typical_k() const;
  // The keys that a typical query sees.
  double keys_seen() const;
  // Of one forward pass, by those estimates.
  double operations() const;
  // Tile slots on an axis, for all sequences and one head.
  int64_t slots(const Axis& axis, int tile_rows, int rows_per_position = 1) const;
  Schedule schedule(const Axis& axis, const Tiling& tiling) const;
  // All heads of a tile together, as they usually lie in memory.
  Schedule memory_order(const Axis& axis, int tile_rows, int heads) const;

  const fa_attention& attention;
  const Device& device;
  Pass pass;
  Masks masks;
  Indices indices;
  Features features;
  int longest_q, longest_k;  // by the caller's hints
  int multiprocessors;       // less the caller's margin
  // These two change where the call stands for some of its sequences: see support/plan_sort.h.
  int packed_sequences = pass.batch + 2;  // at most, with the two fillers
  double typical_length = 0;              // if 0, it follows from the mean and the hint
};

struct ForwardCall : Call {
  ForwardCall(const fa_forward_call& call, const Device& device);

  // The parts into which the caller wants the keys split, or 0.
  int64_t splits() const { return has(kInvariance) ? 1 : given.splits; }

  // The most keys that one sequence's queries can see.
  int visible_keys() const;
  int key_bytes() const { return given.fp8_cache ? 1 : element_bytes(attention.element); }

  const fa_forward_call& given;

 private:
  void add_pages();
};

struct BackwardCall : Call {
  BackwardCall(const fa_backward_call& call, const Device& device);

  const fa_backward_call& given;
};

}  // namespace fa
