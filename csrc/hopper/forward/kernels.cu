// The Hopper forward up to head size 256, without masks.
#include <bit>

#include "hopper/forward/consumer.cuh"
#include "hopper/forward/fp8_cache.cuh"

namespace fa::hopper {

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             1) void forward(const __grid_constant__ ForwardParams params,
                                             const __grid_constant__ TensorMaps maps) {
  describe_kernel<C, Role::kForward>();
  auto& shared = shared_storage<typename C::Storage>();
  if (threadIdx.x == 0) {
    shared.initialise(C::kTakesTransposed && params.transposed_v.data,
                      params.page_box == kGatheredPages);
  }
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.v);
  zero_idle_rows(shared.q, params.fold);
  // If the kernel before this one only zeroes the counter, the leader alone waits, when it draws.
  if (!params.schedule.counter || params.partials.splits) pdl_wait();
  pdl_launch_dependents();
  specialise<C::kWarpgroups>(
      [&](int own_warp) { produce_forward<C>(params, maps, shared, own_warp); },
      [&](int index) { ForwardConsumer<C>(params, shared, index).run(); });
}

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             1) void forward_fp8_cache(const __grid_constant__ ForwardParams params,
                                                       const __grid_constant__ TensorMaps maps) {
  describe_kernel<C, Role::kWideningForward>();
  auto& shared = shared_storage<typename C::Storage>();
  const Pass& p = params.pass;
  if (threadIdx.x == 0) shared.initialise();
  if (threadIdx.x == 32) prefetch_maps(maps.q);
  zero_idle_rows(shared.q, params.fold);
  pdl_wait_and_launch();
  specialise<C::kWarpgroups, C::kLoadRegisters>(
      [&](int own_warp) {
        produce_widened<C>(
            params, maps, shared, own_warp,
            query_loader<fp16>(p, params.fold, {maps.q, p.q}, shared.q, shared.q_pipeline));
      },
      [&](int index) { ForwardConsumer<C>(params, shared, index).run(); });
}

static const bool kAdded = ThisUnit::each([]<class V>(V) {
  instantiate(forward<Forward<V>>);
  if constexpr (has_tall_tile(V::kHeadDim) && !Forward<V>::kFp8 && !kHas<V, kModifiers>) {
    instantiate(forward<Forward<V, true>>);
  }
  if constexpr (!Forward<V>::kFp8 && !V::kFeatures && std::has_single_bit(unsigned{V::kHeadDim})) {
    instantiate(forward_fp8_cache<WideningForward<V>>);
  }
  if constexpr (Forward<V>::kTakesTransposed && !kHas<V, kSoftcap>) {
    instantiate(transpose_ahead<TransposeValues<V>>);
  }
});

}  // namespace fa::hopper
