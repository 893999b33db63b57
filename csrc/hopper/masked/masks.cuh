// A bias and a block mask on Hopper's scores. The bias is one more stream of tiles, in its own
// type.
#pragma once

#include "hopper/frame/walk.cuh"
#include "hopper/frame/wgmma.cuh"
#include "shared/instances.cuh"

namespace fa::hopper {

// Above size 128, shared memory has no room for a bias.
template <class V>
using WithMasks = With<V, kBlockMask | (V::kHeadDim <= 128 ? kBias : 0)>;

// A ring of 64 KB, in panels of Queries rows by 128 bytes. A tile takes as many adjacent panels as
// its type needs, and uses the barriers of the first. A bias that is the same for all queries fills
// only each panel's first row.
template <int Queries, int Keys>
struct BiasTiles {
  static constexpr int kPanelBytes = Queries * 128, kPanels = 64 * 1024 / kPanelBytes;

  static FA_DEVICE int element_bytes(const Bias& bias) {
    return bias.element == FA_FP32 ? 4 : bias.element == FA_BOOL ? 1 : 2;
  }
  static FA_DEVICE int panels_of(const Bias& bias) {
    return ceil_div(Keys * element_bytes(bias), 128);
  }

  // The producer's side.
  FA_DEVICE void load(Producer<kPanels>& ring, const Bias& bias, const TensorMap& map,
                      const Sequence& s, int head, int query, int key) {
    const Tensor rows{bias.data, bias.batch_stride, bias.query_stride, bias.head_stride};
    const Place at(rows, {s.index, 0, s.q.length}, query, head);
    const int count = panels_of(bias), first = ring.wait();
    uint64_t& barrier = ring.expect(count * (bias.query_stride ? kPanelBytes : 128), count);
    if (lane() > 0) return;
    FA_ROLLED for (int i = 0; i < count; ++i) {
      cute::SM90_TMA_LOAD_5D::copy(&map, &barrier, kEvictNormal, panels[first + i],
                                   key + i * 128 / element_bytes(bias), at.row, at.head, at.low,
                                   at.high);
    }
  }

  alignas(1024) char panels[kPanels][kPanelBytes];
};

template <class C>
using BiasTilesOf = BiasTiles<C::kQueries, C::kKeys>;

// The first base of a kernel's storage.
template <class C, bool = kHas<C, kBias>>
struct BiasStorage {
  BiasTilesOf<C> bias;
};
template <class C>
struct BiasStorage<C, false> {};

// A consumer warpgroup's side. Where the kernel owns keys, the scores are transposed.
template <class C>
class MaskReader {
  using T = typename C::Element;
  using Tiles = BiasTilesOf<C>;
  static constexpr int kColumns = C::kStreamed;

 public:
  template <class Storage>
  FA_DEVICE MaskReader(const Masks& masks, Storage& shared, int warpgroup)
      : masks_(masks), tiles_(shared), ring_(shared.bias_pipeline), warpgroup_(warpgroup) {}

  // Starts to load a step's bitmap, while its product runs. rows() gives the thread's RowPair.
  template <class Rows>
  FA_DEVICE void expect(Step step, Rows rows) {
    bits_.load(masks_.blocks, step.bitmap, step.first, rows);
  }

  // The same for rows that take long to find, and so are kept in one register.
  FA_DEVICE void set_rows(RowPair rows) { rows_ = __byte_perm(rows.of[0], rows.of[1], 0x5410); }
  FA_DEVICE void expect(Step step) {
    expect(step, [&] { return RowPair{opaque(rows_), rows_ >> 16}; });
  }

  // Applies both masks to the products, and returns the factor that takes those to base 2.
  FA_DEVICE float apply(Accumulator<kColumns>& scores, float scale) {
    if constexpr (kHas<C, kBias>) {
      if (masks_.bias.data) scale = add_bias(scores, scale);
    }
    bits_.hide(scores);
    return scale * kLog2e;
  }

 private:
  // Found anew for each tile, so that no address is kept in a register.
  struct Origin {
    uint32_t start;  // of the tile
    int lane, row;   // the second is the warp's first
  };

  // Returns what is left of the scale.
  FA_DEVICE float add_bias(Accumulator<kColumns>& scores, float scale) {
    const Bias& bias = masks_.bias;
    const unsigned thread = thread_index();
    const Origin origin{cute::cast_smem_ptr_to_uint(tiles_.bias.panels[ring_.wait()]),
                        int(thread % 32), 64 * warpgroup_ + int(thread / 32 % 4 * 16)};
    if (bias.element == FA_BOOL) {
      hide_false(scores, origin);
    } else {
      bias.element == FA_FP32 ? add_floats(scores, scale, origin)
                              : add_pairs(scores, scale, origin);
      scale = 1;
    }
    __syncwarp();
    ring_.release(Tiles::panels_of(bias));
    return scale;
  }

  // The place (query + own_query, byte + own_byte), as in Tile::at.
  FA_DEVICE uint32_t at(uint32_t start, int query, int byte, int own_query,
                        unsigned own_byte) const {
    const int spread = masks_.bias.query_stride != 0;
    const uint32_t own = Tile<8, 128>::Swizzle::apply(spread * own_query * 128 + own_byte % 128);
    return (start + own_byte / 128 * Tiles::kPanelBytes + own ^ byte % 128) +
           byte / 128 * Tiles::kPanelBytes + spread * query * 128;
  }

  // Of the thread's score (r, c).
  template <class Value>
  FA_DEVICE const Value& value_of(Origin origin, int element_bytes, int r, int c) const {
    const auto [start, own, first_row] = origin;
    const int row = first_row + own / 4, column = own % 4 * 2;
    const uint32_t address =
        C::kOwnsKeys
            ? at(start, c / 2 * 8, 0, column + c % 2, (row + 8 * r) * element_bytes)
            : at(start, 8 * r, (c / 2 * 8 + c % 2) * element_bytes, row, column * element_bytes);
    return reinterpret_cast<const Value&>(shared_unit(address));
  }

  FA_DEVICE void hide_false(Accumulator<kColumns>& scores, Origin origin) const {
    scores.each([&](float& x, int r, int c) {
      const bool kept = C::kOwnsKeys ? value_of<uint8_t>(origin, 1, r, c)
                                     : value_of<uint16_t>(origin, 1, r, c & ~1) & 0xff << c % 2 * 8;
      if (!kept) x = -infinity();
    });
  }

  FA_DEVICE void add_floats(Accumulator<kColumns>& scores, float scale, Origin origin) const {
    scores.each([&](float& x, int r, int c) {
      if constexpr (C::kOwnsKeys) {
        x = fmaf(x, scale, value_of<float>(origin, 4, r, c));
      } else {
        const float2 pair = value_of<float2>(origin, 4, r, c & ~1);
        x = fmaf(x, scale, c % 2 ? pair.y : pair.x);
      }
    });
  }

  FA_DEVICE void add_pairs(Accumulator<kColumns>& scores, float scale, Origin origin) const {
    const auto [start, own, row] = origin;
    FA_UNROLL for (int k = 0; k < kColumns / 16; ++k) {
      uint32_t pairs[4];
      if constexpr (C::kOwnsKeys) {
        load_transposed_matrices(pairs, shared_unit(at(start, 16 * k, 0, own % 8 + own / 16 * 8,
                                                       2 * row + own / 8 % 2 * 16)));
      } else {
        load_matrices(pairs, shared_unit(at(start, 0, 32 * k, row + own % 16, own / 16 * 16)));
      }
      FA_UNROLL for (int i = 0; i < 4; ++i) {
        const float2 pair = from_pair<T>(pairs[i]);
        float* x = scores.x + 8 * k + 2 * i;
        x[0] = fmaf(x[0], scale, pair.x);
        x[1] = fmaf(x[1], scale, pair.y);
      }
    }
  }

  const Masks& masks_;
  BiasStorage<C>& tiles_;
  Consumer<Tiles::kPanels> ring_;
  const int warpgroup_;
  int rows_;
  BlockBits<kColumns> bits_;
};

}  // namespace fa::hopper
