// The exported functions: validate, plan, launch, and turn failures into statuses.
#include <exception>
#include <string_view>

#include "host/backward.h"
#include "host/error.h"
#include "host/forward.h"
#include "host/validate.h"

namespace fa {
namespace {

// Not a string: MinGW's destructors of thread_local objects are unsafe in a DLL.
thread_local char last_error[512];

void set_last_error(std::string_view message) {
  last_error[message.copy(last_error, sizeof last_error - 1)] = '\0';
}

template <class Body>
int guarded(Body body) noexcept {
  try {
    return body();
  } catch (const Failure& failure) {
    set_last_error(failure.message);
    return failure.status;
  } catch (const std::exception& error) {
    set_last_error(error.what());
    return FA_CUDA_ERROR;
  }
}

template <class AnyPass, class Call>
int plan(const Call& call, fa_plan& result) {
  return guarded([&] {
    validate(call);
    result = AnyPass(call, nullptr).plan();
    return FA_OK;
  });
}

template <class AnyPass, class Call>
int run(const Call& call, void* workspace, int64_t workspace_bytes) {
  return guarded([&] {
    validate(call);
    require(uintptr_t(workspace) % 256 == 0, "the workspace must be aligned to 256 bytes");
    const AnyPass pass(call, workspace);
    if (pass.plan().workspace_bytes > workspace_bytes) return FA_NEEDS_WORKSPACE;
    pass.launch();
    return FA_OK;
  });
}

}  // namespace
}  // namespace fa

int fa_abi_version() { return FA_ABI_VERSION; }

const char* fa_kernel_names() {
  static const std::string names = fa::kernel_names();
  return names.c_str();
}

const char* fa_last_error() { return fa::last_error; }

int fa_plan_forward(const fa_forward_call* call, fa_plan* plan) {
  return fa::plan<fa::ForwardPass>(*call, *plan);
}

int fa_plan_backward(const fa_backward_call* call, fa_plan* plan) {
  return fa::plan<fa::BackwardPass>(*call, *plan);
}

int fa_forward(const fa_forward_call* call, void* workspace, int64_t workspace_bytes) {
  return fa::run<fa::ForwardPass>(*call, workspace, workspace_bytes);
}

int fa_backward(const fa_backward_call* call, void* workspace, int64_t workspace_bytes) {
  return fa::run<fa::BackwardPass>(*call, workspace, workspace_bytes);
}
