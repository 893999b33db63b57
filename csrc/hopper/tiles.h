// Tile sizes of the Hopper kernels. A warpgroup computes 64 rows of the tile that stays.
#pragma once

namespace fa::hopper {

struct ForwardTile {
  int warpgroups, keys;
  int stages;           // of K, and of V
  int q_stages;         // two let the next job's Q load early
  bool q_in_registers;  // which does that too, and spares shared-memory bandwidth
  bool stages_output;
  bool overlap = true;
  bool turns = true;
};

constexpr ForwardTile forward_tile(int dim, int value_dim) {
  // Three warpgroups: at this size softmax, not the matrix product, is the limit.
  if (dim <= 64) return {.warpgroups = 3, .keys = 128, .stages = 4, .q_stages = 2, .stages_output = true, .overlap = false};
  if (dim <= 128) return {.warpgroups = 2, .keys = 128, .stages = 2, .q_stages = 2, .stages_output = true};
  // From here on, as many keys as fit twice beside Q.
  if (value_dim <= 128) return {.warpgroups = 2, .keys = 128, .stages = 2, .q_stages = 1};
  return {.warpgroups = 2, .keys = dim <= 192 ? 112 : 80, .stages = 2, .q_stages = 1};
}

constexpr ForwardTile fp8_forward_tile(int dim) {
  if (dim <= 64) return {.warpgroups = 3, .keys = 128, .stages = 2, .q_stages = 2};
  if (dim <= 128) return {.warpgroups = 2, .keys = 192, .stages = 2, .q_stages = 2};
  return {.warpgroups = 2, .keys = 128, .stages = 2, .q_stages = 1};
}

struct KeysTile {
  int queries;
  int stages, k_stages;  // of Q and dO; of K, which is in use until a job's last product
  bool early_dv;         // start dV before computing dS, which takes more registers
};

constexpr KeysTile keys_tile(int dim, bool modified, bool fused) {
  if (dim <= 64 && !modified) return {.queries = 128, .stages = fused ? 2 : 3, .k_stages = 2};
  return {.queries = 64, .stages = fused ? 2 : 3, .k_stages = 2, .early_dv = !modified};
}

struct QueriesTile {
  int keys;
  int k_stages, v_stages, q_stages;
};

constexpr QueriesTile queries_tile(int dim, bool modified) {
  if (dim <= 64) return {.keys = 128, .k_stages = 4, .v_stages = 4, .q_stages = 2};
  if (dim <= 128) return {.keys = modified ? 96 : 128, .k_stages = 2, .v_stages = 2, .q_stages = 2};
  // V is free again after one product, so it misses its second stage least.
  return {.keys = 64, .k_stages = 2, .v_stages = dim <= 192 ? 2 : 1, .q_stages = 1};
}

}  // namespace fa::hopper
