// Stands in for the header of this name, whose PTX a host compiler cannot take.
#pragma once

#include "shared/kernel.h"

namespace fa {
template <class T, int Threads, int Rows>
struct SupportKernel;
template <class Config, Role kRole>
void describe_kernel() {}
}  // namespace fa
