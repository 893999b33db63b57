// Tile sizes of the Hopper kernels. A warpgroup computes 64 rows of the tile that stays.
// An initialiser may leave out only its last fields: nvcc 12.0 drops whatever follows a gap.
#pragma once

namespace fa::hopper {

// How the forward orders its two products and the softmax.
enum class Order {
  kPaired,      // both products start together, and the other warpgroups cover the softmax
  kSequential,  // one after another, so P and the scores can share registers
};

struct ForwardTile {
  int warpgroups, keys;
  int stages;    // of K, and of V
  int q_stages;  // two let the next job's Q load early
  Order order;
  bool stages_output;     // through shared memory, for TMA to write
  bool ping_pong = true;  // consumers issue their products in a fixed order
};

// Up to size 128 there is a second, tall tile. Its third warpgroup hides more of the softmax and of
// the work between jobs, but it wastes more at a ragged or causal edge.
constexpr bool has_tall_tile(int dim) { return dim <= 128; }

// Its speed on each row, over that of the other tile.
constexpr double tall_tile_speed(int dim, int folded_heads) {
  return dim <= 64 ? 1.15 : dim <= 96 ? 1.07 : folded_heads >= 3 ? 1.07 : 0.99;
}

constexpr ForwardTile tall_forward_tile(int dim) {
  return {.warpgroups = 3,
          .keys = dim == 96 ? 96 : 128,
          .stages = dim <= 64 ? 4 : 2,
          .q_stages = dim <= 64 ? 2 : 1,
          .order = dim <= 96 ? Order::kPaired : Order::kSequential,
          .stages_output = true};
}

constexpr ForwardTile forward_tile(int dim, int value_dim) {
  if (dim <= 128) {
    return {.warpgroups = 2,
            .keys = 128,
            .stages = dim <= 64 ? 4 : 2,
            .q_stages = 2,
            .order = Order::kPaired,
            .stages_output = true};
  }
  // From here on, as many keys as fit twice beside Q.
  if (value_dim <= 128) return {.warpgroups = 2, .keys = 128, .stages = 2, .q_stages = 1};
  return {.warpgroups = 2, .keys = dim <= 192 ? 112 : 80, .stages = 2, .q_stages = 1};
}

// One block of a mask. The tiles of a bias take the shared memory of the staged output.
constexpr ForwardTile masked_forward_tile(int dim) {
  if (dim > 128) return {.warpgroups = 2, .keys = 64, .stages = 2, .q_stages = 1};
  return {.warpgroups = 2,
          .keys = 128,
          .stages = dim <= 64 ? 3 : 2,
          .q_stages = dim <= 64 ? 2 : 1,
          .order = Order::kPaired};
}

// The products take half as long, so the softmax is the limit up to size 128. The order is
// sequential, since each tile's P V needs the registers that the scores leave.
constexpr ForwardTile fp8_forward_tile(int dim) {
  return {.warpgroups = dim <= 128 ? 3 : 2,
          .keys = 128,
          .stages = dim <= 128 ? 3 : 2,
          .q_stages = dim <= 128 ? 2 : 1,
          .order = Order::kSequential,
          .stages_output = false,
          .ping_pong = dim > 128};
}

struct KeysTile {
  int queries;
  int stages, k_stages;  // of Q and dO; of K, which is in use until a job's last product
  bool early_dv;         // start dV before computing dS, which takes more registers
};

// Fused above size 64, loading the next K ahead is slower than waiting for it.
constexpr KeysTile keys_tile(int dim, bool modifiers, bool fused) {
  if (dim <= 64 && !modifiers) return {.queries = 128, .stages = fused ? 2 : 3, .k_stages = 2};
  return {
      .queries = 64, .stages = fused ? 2 : 3, .k_stages = fused ? 1 : 2, .early_dv = !modifiers};
}

struct QueriesTile {
  int keys;
  int k_stages, v_stages, q_stages;
};

constexpr QueriesTile queries_tile(int dim, bool modifiers) {
  if (dim <= 64) return {.keys = 128, .k_stages = 4, .v_stages = 4, .q_stages = 2};
  if (dim <= 128)
    return {.keys = modifiers ? 96 : 128, .k_stages = 2, .v_stages = 2, .q_stages = 2};
  // V is free again after one product, so it misses its second stage least.
  return {.keys = 64, .k_stages = 2, .v_stages = dim <= 192 ? 2 : 1, .q_stages = 1};
}

}  // namespace fa::hopper
