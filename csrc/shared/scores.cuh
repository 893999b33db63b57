// What happens between a dot product and its softmax: scale, softcap, ALiBi; and dropout after it.
#pragma once

#include "shared/mask.cuh"

namespace fa {

struct QueryRow {
  int position, head;
};

FA_DEVICE RowMask query_mask(const Band& band, const QueryRow (&rows)[2]) {
  return {{band.keys_of(rows[0].position), band.keys_of(rows[1].position)}};
}

// softcap * tanh(product * scale / softcap) is, in base 2, tanh(product * inner) * outer.
struct Softcap {
  float inner, outer;

  FA_DEVICE Softcap(float scale, float softcap) : outer(softcap * kLog2e) {
    inner = __fdividef(scale, softcap);
  }
};

// All that the "modified" portable kernels do to a thread's two rows, chosen at run time.
class ScoreModifier {
 public:
  ScoreModifier() = default;

  FA_DEVICE ScoreModifier(const Problem& p, const Sequence& s, const QueryRow (&rows)[2]) {
    const Modifiers& m = p.modifiers;
    const int index = clamp(s.index, 0, p.batch - 1);
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const auto [position, head] = rows[r];
      diagonal_[r] = Band(p, s).diagonal(position);
      slope_[r] = m.alibi_slopes ? m.alibi_slopes[index * m.alibi_batch_stride + head] * kLog2e : 0;
      stream_[r] = !m.rng_state
                       ? 0
                       : mix(mix(uint32_t(m.rng_state[0]) + uint32_t(index) * p.heads + head) ^
                             mix(uint32_t(m.rng_state[1]) + position));
    }
  }

  // Turns products into base-2 scores. Under a softcap, tells on_cap(r, c, its derivative).
  template <int Columns, class OnCap>
  FA_DEVICE void apply(const Problem& p, Accumulator<Columns>& scores, int first_key,
                       OnCap on_cap) const {
    if (p.modifiers.softcap > 0) {
      const Softcap cap(p.scale, p.modifiers.softcap);
      scores.each([&](float& x, int r, int c) {
        const float t = fast_tanh(x * cap.inner);
        on_cap(r, c, 1 - t * t);
        x = t * cap.outer;
      });
    } else {
      scores.each([&](float& x, int, int) { x *= p.scale * kLog2e; });
    }
    if (p.modifiers.alibi_slopes) {
      const int own = first_key + fragment_column(0);
      scores.each([&](float& x, int r, int c) {
        x -= slope_[r] * fabsf(float(own - diagonal_[r]) + float(c / 2 * 8 + c % 2));
      });
    }
  }

  template <int Columns>
  FA_DEVICE void apply(const Problem& p, Accumulator<Columns>& scores, int first_key) const {
    apply(p, scores, first_key, [](int, int, float) {});
  }

  // Zeroes the dropped weights, by the rule in flash_attn.h. `first_key` is even.
  template <int Columns>
  FA_DEVICE void drop(const Problem& p, Accumulator<Columns>& weights, int first_key) const {
    if (!p.modifiers.rng_state) return;
    const uint32_t first_pair = first_key / 2 + lane() % 4;
    weights.each([&](float& x, int r, int c) {
      const uint32_t bits = mix(stream_[r] ^ (first_pair + c / 2 * 4) * 0x9e3779b9u);
      if ((c % 2 ? bits >> 16 : bits & 0xffff) < p.modifiers.dropout_threshold) x = 0;
    });
  }

 private:
  // Chris Wellons' lowbias32.
  static FA_DEVICE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
  }

  int diagonal_[2];
  float slope_[2];
  uint32_t stream_[2];
};

}  // namespace fa
