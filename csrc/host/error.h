// Failures travel as exceptions up to api.cpp, and no further.
#pragma once

#include <string>

#include "flash_attn.h"

namespace fa {

struct Failure {
  fa_status status;
  std::string message;
};

inline void require(bool holds, const char* rule) {
  if (!holds) throw Failure{FA_INVALID, rule};
}

}  // namespace fa
