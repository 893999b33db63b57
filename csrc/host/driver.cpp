#include "host/driver.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include "host/error.h"

namespace fa::cu {
namespace {

#ifdef _WIN32
HMODULE open_driver() {
  return LoadLibraryExW(L"nvcuda.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
}
void* find_symbol(HMODULE library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(library, name));
}
#else
void* open_driver() { return dlopen("libcuda.so.1", RTLD_NOW); }
void* find_symbol(void* library, const char* name) { return dlsym(library, name); }
#endif

Driver load() {
  const auto library = open_driver();
  if (!library) throw Failure{FA_NO_CODE, "the NVIDIA driver is not installed"};
  const auto find = [&](const char* name) {
    if (void* function = find_symbol(library, name)) return function;
    throw Failure{FA_NO_CODE, std::string("the NVIDIA driver is older than 525: it lacks ") + name};
  };
  Driver functions;
#define FA_FIND(name, ...) functions.name = reinterpret_cast<decltype(Driver::name)>(find(#name));
  FA_DRIVER_FUNCTIONS(FA_FIND)
#undef FA_FIND
  return functions;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load();
  return loaded;
}

void check(Result result, const char* doing) {
  if (result == kSuccess) return;
  const char *name = nullptr, *meaning = nullptr;
  driver().cuGetErrorName(result, &name);
  driver().cuGetErrorString(result, &meaning);
  const std::string code = " (" + (name ? name : "error " + std::to_string(result)) + ")";
  if (result == kNoBinaryForGpu || result == kUnsupportedPtxVersion) {
    throw Failure{FA_NO_CODE, "this build has no code for this GPU and driver" + code};
  }
  throw Failure{FA_CUDA_ERROR, std::string("CUDA failed while ") + doing + ": " +
                                   (meaning ? meaning : "unknown error") + code};
}

}  // namespace fa::cu
