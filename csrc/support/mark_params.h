// The parameters of mark_indices.
#pragma once

#include "support/params.h"

namespace fa {

enum class Mark {
  kKeys,       // sets the bits of the named keys, in the bitmaps of a mask
  kRepeats,    // copies the indices, with -1 for each repeat
  kOrder,      // copies them in rising stretches of keys, with those that name none last
  kLostPages,  // gives NaN to each query that sees a key on a page that does not exist
};

// For kLostPages a warp takes so many entries of a row of the indices; or, under a bias, of the
// page table, for so many queries. Otherwise it takes a row.
inline constexpr int kPageCheckEntries = 256, kPageCheckQueries = 16;

struct MarkParams : MaskParams {
  Mark mark;
  Extents tasks;  // one for each warp
  int* copy;      // of the indices, with a row for each task
};

}  // namespace fa
