#include "host/launcher.h"

#include <atomic>
#include <vector>

#include "host/error.h"

namespace fa {
namespace {

using cu::check;
using cu::driver;

// Threads may race to fill these caches. They all arrive at values that are equally good.
struct Loaded {
  enum State : uint8_t { kUnloaded, kPlain, kWaitsForPrevious };

  std::atomic<cu::Kernel> handle;
  std::atomic<State> state[kMaxDevices];
};

// The context that the CUDA runtime, and so PyTorch, uses. It is never released.
cu::Context primary_context(const Device& device) {
  static std::atomic<cu::Context> contexts[kMaxDevices];
  cu::Context context = contexts[device.index];
  if (context) return context;
  check(driver().cuDevicePrimaryCtxRetain(&context, device.handle), "selecting the GPU");
  return contexts[device.index] = context;
}

cu::Library load_fatbin(int index) {
  static std::vector<std::atomic<cu::Library>> libraries(kGpuCode.fatbins.size());
  cu::Library first = libraries[index], own = nullptr;
  if (first) return first;
  check(driver().cuLibraryLoadData(&own, kGpuCode.fatbins[index], nullptr, nullptr, 0, nullptr,
                                   nullptr, 0),
        "loading kernels");
  // A kernel's handle must stay the one that was given its shared memory, so the first load wins.
  return libraries[index].compare_exchange_strong(first, own) ? own : first;
}

void load(const Entry& kernel, const Device& device, Loaded& loaded) {
  const CompiledKernel& code = kGpuCode.kernels[kernel.index];
  cu::Kernel handle = nullptr;
  int ptx_version = 0;
  check(driver().cuLibraryGetKernel(&handle, load_fatbin(code.fatbin), code.symbol),
        "finding a kernel");
  check(driver().cuKernelGetAttribute(&ptx_version, cu::kPtxVersion, handle, device.handle),
        "loading a kernel");
  check(driver().cuKernelSetAttribute(cu::kMaxDynamicSharedSizeBytes, kernel.shared_bytes, handle,
                                      device.handle),
        "reserving shared memory");
  loaded.handle = handle;
  loaded.state[device.index] = ptx_version >= 90 ? Loaded::kWaitsForPrevious : Loaded::kPlain;
}

const Loaded& loaded_on(const Device& device, const Entry& kernel) {
  static std::vector<Loaded> all(kGpuCode.kernels.size());
  Loaded& loaded = all[kernel.index];
  if (loaded.state[device.index] == Loaded::kUnloaded) load(kernel, device, loaded);
  return loaded;
}

// nvcc and the host's compiler lay out the parameters separately, so their sizes are compared.
void collect(const Entry& kernel, std::initializer_list<Argument> arguments,
             void* (&addresses)[kMaxParameters]) {
  const auto& expected = kGpuCode.kernels[kernel.index].parameter_bytes;
  for (size_t i = 0; i < kMaxParameters && expected[i]; ++i) {
    if (i >= arguments.size() || arguments.begin()[i].bytes != expected[i]) {
      throw Failure{FA_CUDA_ERROR, "the arguments of " + kernel.name +
                                       " differ from its parameters; please report this"};
    }
    addresses[i] = const_cast<void*>(arguments.begin()[i].address);
  }
}

}  // namespace

Launcher::Launcher(const Device& device, void* stream) : device_(device), stream_(stream) {
  cu::Device current = 0;
  pushed_context_ = driver().cuCtxGetDevice(&current) != cu::kSuccess || current != device.handle;
  if (pushed_context_) {
    check(driver().cuCtxPushCurrent_v2(primary_context(device)), "selecting the GPU");
  }
}

Launcher::~Launcher() {
  cu::Context popped = nullptr;
  if (pushed_context_) driver().cuCtxPopCurrent_v2(&popped);
}

void Launcher::zero(void* start, int64_t bytes) const {
  check(driver().cuMemsetD8Async(uintptr_t(start), 0, bytes, stream_), "zeroing memory");
}

void Launcher::launch(const Entry& kernel, int blocks, std::initializer_list<Argument> arguments,
                      bool pdl) const {
  if (blocks == 0) return;
  void* addresses[kMaxParameters] = {};
  collect(kernel, arguments, addresses);
  const Loaded& loaded = loaded_on(device_, kernel);
  const bool waits = loaded.state[device_.index] == Loaded::kWaitsForPrevious;
  const cu::LaunchAttribute early_start{cu::kProgrammaticStreamSerialization, {1}};
  const cu::LaunchConfig config{
      .grid = {uint32_t(blocks), 1, 1},
      .block = {uint32_t(kernel.threads), 1, 1},
      .shared_bytes = uint32_t(kernel.shared_bytes),
      .stream = stream_,
      .attributes = &early_start,
      .attribute_count = pdl && device_.has_pdl && waits ? 1u : 0u,
  };
  check(driver().cuLaunchKernelEx(&config, loaded.handle, addresses, nullptr),
        "launching a kernel");
}

}  // namespace fa
