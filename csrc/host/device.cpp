#include "host/device.h"

#include <vector>

#include "host/error.h"
#include "host/gpu_code.h"

namespace fa {
namespace {

Device inspect(int index, int driver_version) {
  cu::Device handle = 0;
  cu::check(cu::driver().cuDeviceGet(&handle, index), "finding a GPU");
  const auto ask = [&](cu::DeviceAttribute attribute) {
    int value = 0;
    cu::check(cu::driver().cuDeviceGetAttribute(&value, attribute, handle), "inspecting a GPU");
    return value;
  };
  return {
      .index = index,
      .handle = handle,
      .sm = 10 * ask(cu::kComputeCapabilityMajor) + ask(cu::kComputeCapabilityMinor),
      .multiprocessors = ask(cu::kMultiprocessorCount),
      .shared_bytes_per_block = ask(cu::kMaxSharedMemoryPerBlockOptin),
      .l2_bytes = ask(cu::kL2CacheSize),
      .has_pdl = driver_version >= 12030,
  };
}

std::vector<Device> list_devices() {
  int count = 0, version = 0;
  cu::check(cu::driver().cuDriverGetVersion(&version), "asking the driver's version");
  if (version / 1000 < kGpuCode.cuda_major) {
    throw Failure{FA_NO_CODE, "this build holds CUDA " + std::to_string(kGpuCode.cuda_major) +
                                  " code, and the driver runs only CUDA " +
                                  std::to_string(version / 1000)};
  }
  cu::check(cu::driver().cuInit(0), "starting the driver");
  cu::check(cu::driver().cuDeviceGetCount(&count), "counting GPUs");
  std::vector<Device> devices;
  for (int index = 0; index < count && index < kMaxDevices; ++index) {
    devices.push_back(inspect(index, version));
  }
  return devices;
}

}  // namespace

const Device& find_device(int64_t index) {
  static const std::vector<Device> devices = list_devices();
  require(uint64_t(index) < devices.size(), "device must be the index of a visible GPU");
  return devices[index];
}

}  // namespace fa
