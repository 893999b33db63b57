// Tile sizes of the portable kernels.
#pragma once

namespace fa::portable {

// The shared memory that a tile is made for: an A100's 163 KB, the 99 KB of consumer GPUs, or
// Turing's 64 KB. The last follow from that limit, and have not been timed on a Turing GPU.
enum class Room { kLarge, kSmall, kTuring };

struct ForwardTile {
  int queries, keys, warps;
  int tail = 0;  // a last tile of so few keys has code of its own
};

constexpr ForwardTile forward_tile(int dim, Room room, bool modifiers) {
  // Turing's registers also hold a tile in flight.
  if (room == Room::kTuring)
    return {.queries = 128, .keys = 64, .warps = dim <= 64 && !modifiers ? 4 : 8};
  // At size 32 the softmax is the limit, and few registers let a third block share the SM.
  if (dim <= 32) return {.queries = 128, .keys = 64, .warps = 4};
  // With 32 rows a warp, each load of K and V feeds two products.
  if (dim <= 64) return {.queries = 128, .keys = 96, .warps = 4, .tail = 32};
  if (dim <= 128) return {.queries = 128, .keys = 64, .warps = 4};
  // From here on, the output of 16 rows fills half of the registers.
  if (dim <= 192) return {.queries = 128, .keys = 64, .warps = 8};
  return {.queries = 128, .keys = room == Room::kSmall ? 32 : 96, .warps = 8};
}

// A tile of keys lies in one block of a mask.
constexpr ForwardTile masked_forward_tile(int dim, Room room) {
  if (dim <= 128) return {.queries = 128, .keys = 64, .warps = 4};
  return {.queries = 128, .keys = room == Room::kSmall ? 32 : 64, .warps = 8};
}

// A short sequence fills one small tile, and many such blocks share an SM to hide their latency.
// Up to size 128 these kernels exist, and for size 32 too.
constexpr bool has_short_tiles(int dim) { return dim <= 128; }
constexpr ForwardTile short_tile(int rows) {
  return {.queries = rows, .keys = rows, .warps = rows / 16};
}

// Turing has neither those nor the decode kernel. It has this one, for a few queries.
inline constexpr ForwardTile kTuringShortTile{.queries = 16, .keys = 32, .warps = 1};

// The most that one of the short kernels' threads may use, which sets how many blocks fit.
constexpr int short_forward_registers(int dim) { return dim <= 32 ? 96 : dim <= 64 ? 128 : 168; }
constexpr int short_backward_registers(int dim) { return dim <= 32 ? 128 : dim <= 64 ? 168 : 255; }

struct DecodeTile {
  int warps, stages;
};

// Bandwidth needs some 64 KB of loads in flight on each SM; a stage is 16 rows of K and of V.
constexpr DecodeTile decode_tile(int dim) {
  return {.warps = dim <= 128 ? 4 : 2, .stages = dim <= 64 ? 4 : 3};
}

// Each product spreads its warps over the result: so many down its rows, and the rest across.
struct WarpsDown {
  int scores, dkv, dq;
};

struct BackwardTile {
  int queries, keys, warps;
  WarpsDown down;
};

// Near-square shares of each result need the fewest loads from shared memory.
constexpr BackwardTile backward_tile(int dim, Room room) {
  constexpr BackwardTile kTuring[] = {
      {.queries = 32, .keys = 128, .warps = 8, .down = {.scores = 1, .dkv = 4, .dq = 2}},  // 64
      {.queries = 64, .keys = 64, .warps = 4, .down = {.scores = 2, .dkv = 4, .dq = 2}},   // 96
      {.queries = 32, .keys = 64, .warps = 8, .down = {.scores = 2, .dkv = 2, .dq = 2}},   // 128
  };
  constexpr BackwardTile kSmall[] = {
      {.queries = 64, .keys = 128, .warps = 8, .down = {.scores = 2, .dkv = 4, .dq = 4}},  // 64
      {.queries = 64, .keys = 64, .warps = 4, .down = {.scores = 2, .dkv = 4, .dq = 2}},   // 96
      {.queries = 32, .keys = 128, .warps = 8, .down = {.scores = 1, .dkv = 4, .dq = 2}},  // 128
      {.queries = 32, .keys = 64, .warps = 8, .down = {.scores = 2, .dkv = 4, .dq = 2}},   // 192
      {.queries = 32, .keys = 32, .warps = 4, .down = {.scores = 2, .dkv = 1, .dq = 1}},   // 256
  };
  constexpr BackwardTile kLarge[] = {
      {.queries = 128, .keys = 128, .warps = 8, .down = {.scores = 4, .dkv = 4, .dq = 4}},  // 64
      {.queries = 64, .keys = 128, .warps = 8, .down = {.scores = 2, .dkv = 8, .dq = 4}},   // 96
      {.queries = 64, .keys = 128, .warps = 8, .down = {.scores = 2, .dkv = 4, .dq = 2}},   // 128
      {.queries = 64, .keys = 64, .warps = 8, .down = {.scores = 4, .dkv = 4, .dq = 2}},    // 192
      {.queries = 64, .keys = 64, .warps = 8, .down = {.scores = 4, .dkv = 2, .dq = 2}},    // 256
  };
  // Two such blocks share an SM.
  if (dim <= 32)
    return {.queries = 64, .keys = 128, .warps = 4, .down = {.scores = 2, .dkv = 4, .dq = 4}};
  const int index = (dim > 64) + (dim > 96) + (dim > 128) + (dim > 192);
  return room == Room::kTuring  ? kTuring[index]
         : room == Room::kSmall ? kSmall[index]
                                : kLarge[index];
}

// Q and dO get a second buffer where it fits. Turing's is in registers.
constexpr int backward_stages(int dim, Room room) {
  const BackwardTile tile = backward_tile(dim, room);
  const int bytes =
      4 * (tile.keys * dim + 2 * tile.queries * dim + tile.queries * tile.keys + 4 * tile.queries);
  return room != Room::kTuring && bytes <= (room == Room::kSmall ? 99 : 163) * 1024 ? 2 : 1;
}

constexpr ForwardTile backward_queries_tile(int dim, bool turing) {
  return {.queries = 64, .keys = dim > 128 || turing ? 32 : 64, .warps = 4};
}

// In the general kernels, so many warps share 16 owned rows, and each takes a slice of the columns.
inline constexpr int kGeneralWarps = 8;

struct GeneralTile {
  int slices;
  int streamed;  // rows of a stage

  constexpr int owned() const { return 16 * kGeneralWarps / slices; }
};

// A warp's registers hold 256 columns of Q and of the output. A stage is about 32 KB.
constexpr GeneralTile general_forward_tile(int dim, bool latent) {
  return {.slices = dim > 256 ? 2 : 1,
          .streamed = dim <= 128             ? 64
                      : dim <= 256 || latent ? 32
                                             : 16};
}

// They hold 128 columns of K, V and both gradients.
constexpr GeneralTile general_backward_tile(int dim) {
  return {.slices = dim > 128 ? dim / 128 : 1, .streamed = dim <= 128 ? 64 : dim <= 256 ? 32 : 16};
}

}  // namespace fa::portable
