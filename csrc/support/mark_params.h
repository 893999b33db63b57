// The parameters of mark_indices.
#pragma once

#include "support/params.h"

namespace fa {

enum class Mark {
  kKeys,       // sets the bits of the named keys, in the bitmaps of a mask
  kRepeats,    // copies the indices, with -1 for each repeat
  kLostPages,  // gives NaN to each query that names a key on a page that does not exist
};

// For kLostPages a warp takes so many entries of a row. Otherwise it takes the row.
inline constexpr int kPageCheckEntries = 256;

struct MarkParams : MaskParams {
  Mark mark;
  Extents tasks;  // one for each warp
  int* distinct;  // the copy, with a row for each task
};

}  // namespace fa
