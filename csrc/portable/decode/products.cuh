// The two products of a decode warp on 16 keys, for a cache of Q's type and for one in e4m3.
#pragma once

#include "portable/mma.cuh"
#include "shared/fp8_cache.cuh"
#include "shared/softmax.cuh"

namespace fa::portable {

template <class T, int Dim>
class PlainProducts {
 public:
  using Cached = T;

  template <class AnyTile>
  FA_DEVICE PlainProducts(const ForwardParams&, int, int, AnyTile& q) {
    load_operand(q_, q, 0);
  }

  template <class AnyTile>
  FA_DEVICE void add_scores(Accumulator<16> (&scores)[1], AnyTile& k) const {
    multiply_add<T, Dim>(scores, registers(&q_), rows(k));
  }

  template <class AnyTile>
  FA_DEVICE void add_values(Accumulator<Dim> (&out)[1], const Accumulator<16>& weights,
                            AnyTile& v) const {
    const OperandOf<T, 16> operand = to_operand<T>(weights);
    multiply_add<T, 16>(out, registers(&operand), columns(v));
  }

  // Puts the output in order, and returns its factor.
  template <int Columns>
  static FA_DEVICE float finish(const ForwardParams&, int, int, Accumulator<Columns>&) {
    return 1;
  }

 private:
  OperandOf<T, Dim> q_;
};

// The products are in fp16, into which e4m3 widens most cheaply. ldmatrix hands a lane four
// adjacent columns in each 16, where mma expects two pairs. So Q's columns are reordered to match
// before the loop, and the output's after it.
template <class T, int Dim>
class Fp8Products {
 public:
  using Cached = e4m3;

  template <class AnyTile>
  FA_DEVICE Fp8Products(const ForwardParams& params, int sequence, int kv_head, AnyTile& q) {
    const float descale = descale_of(params.k_descale, params.pass, sequence, kv_head);
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      uint2 own[Dim / 16];
      FA_UNROLL for (int k = 0; k < Dim / 16; ++k) {
        own[k] = q.template at<uint2>(8 * r, 32 * k, lane() / 4, lane() % 4 * 8);
      }
      const float gain = fitting_gain(own);
      FA_UNROLL for (int k = 0; k < Dim / 16; ++k) {
        const float2 low = from_pair<T>(own[k].x), high = from_pair<T>(own[k].y);
        q_.x[k][r] = to_pair<fp16>(low.x * gain, high.x * gain);
        q_.x[k][2 + r] = to_pair<fp16>(low.y * gain, high.y * gain);
      }
      factors_.factor[r] = __fdividef(descale * Widened::kUnit, gain);
    }
  }

  template <class AnyTile>
  FA_DEVICE void add_scores(Accumulator<16> (&scores)[1], AnyTile& k) const {
    FA_UNROLL for (int byte = 0; byte < Dim; byte += 32) {
      uint32_t bytes[4];
      load_matrices(bytes, k.down(0, byte));
      FA_UNROLL for (int i = 0; i < 4; ++i) {
        const Widened keys(bytes[i]);
        multiply_add_piece(scores[0].x + i % 2 * 4, q_.x[byte / 16 + i / 2], keys.even, keys.odd);
      }
    }
    factors_.apply(scores[0]);
  }

  template <class AnyTile>
  FA_DEVICE void add_values(Accumulator<Dim> (&out)[1], const Accumulator<16>& weights,
                            AnyTile& v) const {
    const Operand<1> operand = to_operand<fp16>(weights);
    FA_UNROLL for (int byte = 0; byte < Dim; byte += 32) {
      uint32_t bytes[4];
      load_transposed_matrices(bytes, v.down(0, byte));
      FA_UNROLL for (int i = 0; i < 2; ++i) {
        const Widened upper(bytes[2 * i]), lower(bytes[2 * i + 1]);
        float* sum = out[0].x + byte / 2 + 8 * i;
        multiply_add_piece(sum, operand.x[0], upper.even, lower.even);
        multiply_add_piece(sum + 4, operand.x[0], upper.odd, lower.odd);
      }
    }
  }

  // Of each 16 columns, a row's lane t holds 4t, 4t + 2, 4t + 1 and 4t + 3, in this order.
  template <int Columns>
  static FA_DEVICE float finish(const ForwardParams& params, int sequence, int kv_head,
                                Accumulator<Columns>& out) {
    const Accumulator<Columns> held = out;
    out.each([&](float& x, int r, int c) {
      const int holder = c / 2 % 2 * 2 + lane() % 4 / 2, first = c / 4 * 4 + c % 2 * 2;
      const float even = __shfl_sync(kAllLanes, held(r, first), holder, 4);
      const float odd = __shfl_sync(kAllLanes, held(r, first + 1), holder, 4);
      x = lane() % 2 ? odd : even;
    });
    return descale_of(params.v_descale, params.pass, sequence, kv_head) * Widened::kUnit;
  }

 private:
  static FA_DEVICE float fitting_gain(const uint2 (&own)[Dim / 16]) {
    if constexpr (std::is_same_v<T, fp16>) return 1;
    float top = 0;
    FA_UNROLL for (int i = 0; i < Dim / 8; ++i) {
      const float2 pair = from_pair<T>(i % 2 ? own[i / 2].y : own[i / 2].x);
      top = fmaxf(top, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    return gain_into_fp16(max_lanes<4>(top));
  }

  static FA_DEVICE void multiply_add_piece(float* sum, const uint32_t (&a)[4], uint32_t b0,
                                           uint32_t b1) {
    MmaAtom<fp16>::fma(sum[0], sum[1], sum[2], sum[3], a[0], a[1], a[2], a[3], b0, b1, sum[0],
                       sum[1], sum[2], sum[3]);
  }

  OperandOf<fp16, Dim> q_;
  RowFactors factors_;
};

}  // namespace fa::portable
