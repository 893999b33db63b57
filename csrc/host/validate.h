// The rules of flash_attn.h. Each throws FA_INVALID with the rule that a call breaks.
#pragma once

#include "flash_attn.h"

namespace fa {

void validate(const fa_forward_call& call);
void validate(const fa_backward_call& call);

inline int element_bytes(int64_t element) {
  return element == FA_FP32 ? 4 : element == FA_E4M3 || element == FA_BOOL ? 1 : 2;
}

}  // namespace fa
