// replay DRIVER LIBRARY SCRIPT: makes the calls of a script through the C interface, and prints
// what happened. It needs no Python, so it runs under Wine and QEMU. script.py writes the scripts.
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "flash_attn.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

[[noreturn]] void fail(const std::string& reason) {
  std::cerr << "replay: " << reason << std::endl;
  std::exit(1);
}

class Module {
 public:
#ifdef _WIN32
  explicit Module(const char* path) : handle_(LoadLibraryA(path)) {}
  void* find(const char* name) const { return (void*)GetProcAddress(HMODULE(handle_), name); }
#else
  explicit Module(const char* path) : handle_(dlopen(path, RTLD_NOW)) {}
  void* find(const char* name) const { return dlsym(handle_, name); }
#endif

  template <class Result = int, class... Arguments>
  Result call(const std::string& name, Arguments... arguments) const {
    void* function = handle_ ? find(name.c_str()) : nullptr;
    if (!function) fail("cannot load " + name);
    return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
  }

  template <class... Arguments>
  void must(const std::string& name, Arguments... arguments) const {
    if (const int error = call(name, arguments...)) fail(name + ": " + std::to_string(error));
  }

 private:
  void* handle_;
};

class Replay {
 public:
  Replay(const char* driver, const char* library) : driver_(driver), library_(library) {}

  void run(const std::string& line) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    if (command == "forward" || command == "backward") {
      call(command, words);
    } else if (command == "allocate") {
      allocate(number(words));
    } else if (command == "write") {
      write(words);
    } else if (command == "noise") {
      noise(words);
    } else if (command == "digest") {
      digest(words);
    } else {
      driver_.call<void>("stand_in_command", line.c_str());
      print_events();
    }
  }

 private:
  static uint64_t number(std::istream& words) {
    uint64_t value = 0;
    words >> value;
    return value;
  }

  void print_events() const {
    if (!real_) std::cout << driver_.call<const char*>("stand_in_events");
  }

  // The workspace's offset, then the words of the call's structs. "@8" is an offset in device
  // memory, and "&8" the address of word 8.
  void call(const std::string& pass, std::istream& tokens) const {
    void* workspace = reinterpret_cast<void*>(base_ + number(tokens));
    uint64_t words[256] = {}, *next = words;
    for (std::string token; tokens >> token; ++next) {
      const uint64_t value = std::stoull(token.substr(token[0] == '@' || token[0] == '&'));
      *next = token[0] == '@' ? base_ + value : token[0] == '&' ? uintptr_t(words + value) : value;
    }
    fa_plan plan{0, "-", "-"};
    int status = library_.call("fa_plan_" + pass, words, &plan);
    std::cout << "plan " << status << ' ' << plan.workspace_bytes << ' ' << plan.family << ' '
              << plan.kernel << '\n';
    if (plan.workspace_bytes > 0) {
      status = library_.call("fa_" + pass, words, workspace, plan.workspace_bytes - 1);
      if (status != FA_NEEDS_WORKSPACE) fail("a call took too small a workspace");
    }
    status = library_.call("fa_" + pass, words, workspace, plan.workspace_bytes);
    if (real_) driver_.must("cuCtxSynchronize");
    print_events();
    std::cout << "status " << status << ' '
              << (status ? library_.call<const char*>("fa_last_error") : "") << '\n';
  }

  // The remaining commands need a real driver.
  void allocate(uint64_t bytes) {
    void* context = nullptr;
    driver_.must("cuInit", 0);
    driver_.must("cuDevicePrimaryCtxRetain", &context, 0);
    driver_.must("cuCtxPushCurrent_v2", context);
    driver_.must("cuMemAlloc_v2", &base_, bytes);
    real_ = true;
  }

  void upload(uint64_t offset, const std::vector<uint32_t>& values) const {
    driver_.must("cuMemcpyHtoD_v2", base_ + offset, values.data(), 4 * values.size());
  }

  // An offset, and 32-bit values.
  void write(std::istream& words) const {
    const uint64_t offset = number(words);
    std::vector<uint32_t> values;
    for (uint32_t value; words >> value;) values.push_back(value);
    upload(offset, values);
  }

  // An offset, a count of 32-bit words, their random bits, and the bits that are set.
  void noise(std::istream& words) {
    const uint64_t offset = number(words);
    std::vector<uint32_t> values(number(words));
    const uint32_t random = number(words), set = number(words);
    for (uint32_t& value : values) {
      state_ = state_ * 6364136223846793005u + 1442695040888963407u;
      value = (state_ >> 32 & random) | set;
    }
    upload(offset, values);
  }

  // An offset and a count of 32-bit words. Prints their FNV hash.
  void digest(std::istream& words) const {
    const uint64_t offset = number(words);
    std::vector<uint32_t> values(number(words));
    driver_.must("cuMemcpyDtoH_v2", values.data(), base_ + offset, 4 * values.size());
    uint64_t hash = 14695981039346656037u;
    for (const uint32_t value : values) hash = (hash ^ value) * 1099511628211u;
    std::cout << "digest " << hash << '\n';
  }

  Module driver_, library_;
  uint64_t base_ = uint64_t{1} << 46;  // BASE in script.py
  uint64_t state_ = 0;
  bool real_ = false;
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) fail("usage: replay DRIVER LIBRARY SCRIPT");
  Replay replay(arguments[1], arguments[2]);
  std::ifstream script(arguments[3]);
  if (!script) fail(std::string("cannot read ") + arguments[3]);
  for (std::string line; std::getline(script, line);) replay.run(line);
  std::cout.flush();
}
