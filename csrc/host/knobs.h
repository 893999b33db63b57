#pragma once
#include <cstdlib>
inline int knob(const char* n, int d) { const char* v = getenv(n); return v ? atoi(v) : d; }
#ifdef FA_KNOBS
#define KNOB(n, d) knob(n, d)
#else
#define KNOB(n, d) d
#endif
#define FA_TAIL KNOB("K_TAIL", 3)
#define FA_RESIDENT KNOB("K_RESIDENT", 1)
#define FA_FUSE KNOB("K_FUSE", 1000)
