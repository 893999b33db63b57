// A decode warp's loads of K and V, 16 rows of each at a time.
#pragma once

#include "portable/cache_rows.cuh"
#include "portable/streamed_rows.cuh"

namespace fa::portable {

// Lanes 0 to 15 each find one row of K, and the others one of V. A row's page is looked up one
// fetch ahead.
template <class C>
class KeyStream {
  using AnyTile = typename C::KeyTile;

 public:
  FA_DEVICE KeyStream(const ForwardParams& params, const Span& keys, int head, int begin, int end,
                      uint64_t policy)
      : params_(params), keys_(keys), head_(head), key_(begin), end_(end), policy_(policy) {
    look_up();
  }

  // Starts the next copies, as one group. That is empty if it `skips` their keys.
  FA_DEVICE void fetch(AnyTile& k, AnyTile& v, bool skips = false) {
    if (key_ < end_) {
      const Pass& p = params_.pass;
      const int page = clamp(next_.page, 0, p.cache.batches - 1);
      const Rows rows{keys_.length - key_,
                      C::kGeneral ? __ballot_sync(kAllLanes, page == next_.page) : 0};
      const uint64_t own = uint64_t((lane() < 16 ? p.k : p.v).at(page, next_.row, head_));
      if (page != next_.page) pageless_ = min(pageless_, key_);
      key_ += C::kKeys;
      look_up();
      if (!skips && C::kGeneral && p.cache.k_bytes) {
        copy_words(k, own, 0, rows, p.cache.k_bytes);
        copy_words(v, own, 16, rows, p.cache.v_bytes);
      } else if (!skips) {
        copy(k, own, 0, rows, p.head_dim);
        copy(v, own, 16, rows, p.value_dim);
      }
    }
    cp_async_fence();
  }

  // The first key so far whose page does not exist, or kMaxLength.
  FA_DEVICE int first_without_page() const {
    return __reduce_min_sync(kAllLanes, pageless_ + lane() % 16);
  }

 private:
  // Those of a step that are copied; the others become zeros. Only a mask can hide a missing page.
  struct Rows {
    int count;
    unsigned paged;

    FA_DEVICE bool has(int row) const { return row < count && (!C::kGeneral || paged >> row & 1); }
  };

  FA_DEVICE void look_up() {
    const Cache& cache = params_.pass.cache;
    const int position = keys_.start + min(key_ + lane() % 16, keys_.length - 1);
    next_ = cache.page_table && key_ < end_ ? look_up_page(cache, keys_.batch, position)
                                            : PagedRow{keys_.batch, position};
  }

  FA_DEVICE void copy(AnyTile& tile, uint64_t found, int first_lane, Rows rows, int width) const {
    constexpr bool kWholeLines = !C::kGeneral && AnyTile::kPanelBytes == 128;
    stream_rows<kWholeLines>(tile, found, first_lane, policy_, [&](int row, int byte) {
      return rows.has(row) && byte < C::kCacheBytes * width;
    });
  }

  // The warp takes one row at a time.
  static FA_DEVICE void copy_words(AnyTile& tile, uint64_t found, int first_lane, Rows rows,
                                   int bytes) {
    constexpr int kPanelBytes = AnyTile::kPanelBytes, kRowBytes = AnyTile::kPanels * kPanelBytes;
    const unsigned own = opaque(threadIdx.x) % 32u * 4;
    FA_ROLLED for (int row = 0; row < 16; ++row) {
      const char* source =
          reinterpret_cast<const char*>(__shfl_sync(kAllLanes, found, first_lane + row)) + own;
      char* to =
          &tile.template at<char>(0, own / kPanelBytes * kPanelBytes, row, own % kPanelBytes);
      FA_UNROLL for (int byte = 0; byte < kRowBytes; byte += 128) {
        if (byte + own >= kRowBytes) break;
        copy_small<4>(to + 16 * byte, source + byte, rows.has(row) && byte + own < bytes);
      }
    }
  }

  const ForwardParams& params_;
  const Span& keys_;
  const int head_;
  int key_;
  const int end_;
  const uint64_t policy_;
  PagedRow next_;
  int pageless_ = kMaxLength;  // the first key of the first step in which this lane had no page
};

}  // namespace fa::portable
