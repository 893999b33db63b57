// The exported functions: validate, plan, launch, and turn failures into statuses.
#include <exception>

#include "host/backward.h"
#include "host/error.h"
#include "host/forward.h"
#include "host/validate.h"

namespace fa {
namespace {

thread_local std::string last_error;

template <class Body>
int guarded(Body body) noexcept {
  try {
    return body();
  } catch (const Failure& failure) {
    last_error = failure.message;
    return failure.status;
  } catch (const std::exception& error) {
    last_error = error.what();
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

const char* fa_last_error() { return fa::last_error.c_str(); }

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
