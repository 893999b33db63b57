#include "host/device.h"

#include <vector>

#include "host/error.h"

namespace fa {
namespace {

std::vector<Device> list_devices() {
  int count = 0, driver = 0;
  check_cuda(cudaGetDeviceCount(&count), "counting GPUs");
  check_cuda(cudaDriverGetVersion(&driver), "asking the driver's version");
  std::vector<Device> devices;
  for (int index = 0; index < count && index < kMaxDevices; ++index) {
    const auto ask = [&](cudaDeviceAttr attribute) {
      int value = 0;
      check_cuda(cudaDeviceGetAttribute(&value, attribute, index), "inspecting a GPU");
      return value;
    };
    devices.push_back({
        .index = index,
        .sm = 10 * ask(cudaDevAttrComputeCapabilityMajor) + ask(cudaDevAttrComputeCapabilityMinor),
        .multiprocessors = ask(cudaDevAttrMultiProcessorCount),
        .shared_bytes_per_block = ask(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .overlaps_launches = driver >= 12030,  // earlier drivers cannot capture that in a graph
    });
  }
  return devices;
}

// Threads may race here: they all arrive at the same state.
Entry::State load(const Entry& kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel.function), "loading a kernel");
  check_cuda(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  kernel.shared_bytes),
             "reserving shared memory");
  return attributes.ptxVersion >= 90 ? Entry::kWaitsForPrevious : Entry::kLoaded;
}

}  // namespace

const Device& find_device(int64_t index) {
  static const std::vector<Device> devices = list_devices();
  require(uint64_t(index) < devices.size(), "device must be the index of a visible GPU");
  return devices[index];
}

Launcher::Launcher(const Device& device, void* stream) : device_(device), stream_(stream) {
  check_cuda(cudaGetDevice(&previous_), "asking for the current GPU");
  // Even if it is current: a new thread has no context until this call, and TMA maps need one.
  check_cuda(cudaSetDevice(device.index), "selecting the GPU");
}

Launcher::~Launcher() {
  if (previous_ != device_.index) cudaSetDevice(previous_);
}

void Launcher::zero(void* start, int64_t bytes) const {
  check_cuda(cudaMemsetAsync(start, 0, bytes, static_cast<cudaStream_t>(stream_)), "zeroing a sum");
}

void Launcher::launch(const Entry& kernel, int blocks, std::initializer_list<const void*> arguments,
                      bool overlap) const {
  if (blocks == 0) return;
  auto& state = kernel.state[device_.index];
  if (state == Entry::kUnloaded) state = load(kernel);
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      .gridDim = dim3(blocks),
      .blockDim = dim3(kernel.threads),
      .dynamicSmemBytes = size_t(kernel.shared_bytes),
      .stream = static_cast<cudaStream_t>(stream_),
      .attrs = &early_start,
      .numAttrs = overlap && device_.overlaps_launches && state == Entry::kWaitsForPrevious,
  };
  check_cuda(cudaLaunchKernelExC(&config, kernel.function, const_cast<void**>(arguments.begin())),
             "launching a kernel");
}

}  // namespace fa
