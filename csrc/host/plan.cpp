#include "host/plan.h"

#include "host/launcher.h"

namespace fa {

void run(const Plan& plan, const Call& call) {
  const Launcher launcher(call.device, call.attention.stream);
  for (const auto& [start, bytes] : plan.zeroed) launcher.zero(start, bytes);
  for (const Launch& launch : plan.launches) {
    TensorMaps maps;
    if (launch.maps) maps = make_tensor_maps(*launch.maps);
    TensorMap bias_map{};
    if (launch.bias_map) bias_map = make_tensor_map(*launch.bias_map);
    const Argument params = std::visit([](const auto& p) { return Argument(&p); }, launch.params);
    launcher.launch(*launch.kernel, launch.blocks, {params, &maps, &bias_map}, launch.pdl);
  }
}

}  // namespace fa
