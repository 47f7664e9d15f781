// The innermost loop of a matrix product: a few rows of activations against a few panels of weights.
//
// Every output is one chain of fused multiply-adds in order of depth, whatever the tile's shape and however the
// depth is sliced. That is what makes a token's logits independent of the batch around it.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "simd.h"

namespace specpool {

// Weights are stored in panels of kPanel outputs: [depth][kPanel], or [depth / 2][kPanel][2] for bfloat16, whose
// pairs widen with one shift and one mask, and for int8, whose pairs multiply as one. packing.py writes this layout.
constexpr int kPanel = 2 * kLanes;
template <class Weight>
constexpr bool kInteger = std::is_same_v<Weight, int8_t>;
template <class Weight>
constexpr bool kPlain = sizeof(Weight) > 1;  // with no scales
template <class Weight>
constexpr int kWeightsIn = std::is_same_v<Weight, Int4> || std::is_same_v<Weight, Mxfp4> ? 2 : 1;
template <class Weight>
constexpr int kPairBytes = 2 * kPanel * sizeof(Weight) / kWeightsIn<Weight>;  // of two depths of a panel
// Weight.scale_words in weights/weight.py says what these hold.
template <class Weight>
using Scale = std::conditional_t<std::is_same_v<Weight, Mxfp4>, uint8_t, float>;
// A tile's activations are stored as [depth / kChunk][rows][kChunk], so that one pointer reaches all of its rows.
constexpr int kChunk = 16;
constexpr int kTileRows = (kRegisters - 4) / 2;  // leaves two registers for weights, one for a row and one for a mask
// Few rows take several panels at once. On Intel's AVX-512, rows that leave no room for six do best with one panel
// whose fetches are spread. That costs Zen 5 up to a fifth, and only AMD's CPUs choose the bfloat16 dot product.
#ifdef SPECPOOL_BF16_DOT
constexpr bool kSpreads = false;
#else
constexpr bool kSpreads = kLanes == 16;
#endif
constexpr int kStreamPanels = kSpreads ? 6 : 3;
constexpr int most_rows(int panels) { return kTileRows / (kSpreads && panels > 1 ? kStreamPanels : panels); }
// A tile starts at a multiple of this depth. It is MOST_GROUP in weights/weight.py.
constexpr int kSliceDepth = 512;
// How far ahead weights are fetched into L1: tuned on Zen 5 for AVX-512, and on Zen 3 for AVX2.
constexpr int kNearBytes = kLanes == 16 ? 1536 : 512;

#ifdef SPECPOOL_BF16_DOT
template <class Weight>
constexpr bool kDot = std::is_same_v<Weight, Bfloat16>;
#ifdef __AVX512BF16__
INLINE Vec dot(Bits a, Bits b, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
// The instruction's definition, so that CPUs without it can test the code around it.
INLINE Vec dot(Bits a, Bits b, Vec sum) {
  return fma((Vec)(a << 16), (Vec)(b << 16), fma((Vec)(a & 0xffff0000), (Vec)(b & 0xffff0000), sum));
}
#endif
#else
template <class Weight>
constexpr bool kDot = false;
Vec dot(Bits a, Bits b, Vec sum);
#endif

// AMX_TILES names one of the classes in amx.h.
#ifdef AMX_TILES
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#define AMX_TILES PlainTiles
#endif
template <class Weight>
constexpr bool kAmx = kHasAmx && std::is_same_v<Weight, Bfloat16>;

// What activations are packed as.
struct Run;
template <class Weight>
using Packed = std::conditional_t<
    kWeightsIn<Weight> == 2, Run,
    std::conditional_t<kInteger<Weight>, int16_t, std::conditional_t<kDot<Weight> || kAmx<Weight>, Bfloat16, float>>>;

// What a tile of one panel fetches from memory while it computes. Several panels are several streams, which the CPU's
// own prefetcher serves better.
struct Ahead {
  static constexpr size_t kPageBytes = 4096, kPages = kChunk / 2, kWindowBytes = kPages * kPageBytes;

  const char* next;
  size_t step;  // bytes for each pair of depths
  // An Intel core gets more from memory by reading several pages at once. With this, each aligned window is still
  // fetched whole, but a chunk's pairs each take their share from a page of their own.
  bool spreads;

  size_t stride() const { return spreads ? kPageBytes : step; }  // from one pair of a chunk to the next
  const char* take_chunk() {
    const char* first = std::exchange(next, next + kPages * step);
    const size_t within = reinterpret_cast<uintptr_t>(first) % kWindowBytes;
    return spreads ? first - within + within / kPages : first;
  }
};

template <class Weight>
struct Tile {
  const Packed<Weight>* activations;
  const float* scales;  // of int16 activations: [group][row]
  const Weight* weights;
  const Scale<Weight>* weight_scales;  // [panel][group][kPanel]
  size_t panel_size, panel_scales;     // from one panel to the next
  int depth, group;
  float* sums;  // [panel][row][kPanel]
  bool resume;  // add to `sums` rather than start from zero
  Ahead ahead;
};

INLINE Bits high_halves(Bits both) {
#ifdef __AVX512F__
  return both & 0xffff0000;
#else
  // A full tile needs all 16 registers but one. Given the choice, compilers keep the mask in one and spill sums.
  static constexpr Bits kMask = Bits{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(both) : "m"(kMask));
  return both;
#endif
}

// A tall tile has no register to spare. Given the choice, compilers move its sums about and load activations early.
template <bool kIsTall>
INLINE void add_product(Vec& sum, Vec a, Vec b) {
  if constexpr (kIsTall) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    sum = fma(a, b, sum);
  }
}

// One vector of weights, for the even or the odd depth of a pair.
template <class Weight>
INLINE Vec load_weights(const Weight* pair, int odd, int half, const float* scales) {
  if constexpr (std::is_same_v<Weight, Bfloat16>) {
    const Bits both = read_as<Bits>(pair + half * kPanel);
    return (Vec)(odd ? high_halves(both) : both << 16);
  } else if constexpr (std::is_same_v<Weight, Float8>) {
    return load_small(pair + odd * kPanel + half * kLanes) * load(scales + half * kLanes);
  } else {
    return load(pair + odd * kPanel + half * kLanes);
  }
}

template <class Weight, int kRows>
INLINE void accumulate_pair(Vec (&sums)[kRows][2], const Packed<Weight>* x, const Weight* pair, const float* scales) {
  if constexpr (kDot<Weight>) {
    const Bits w[2] = {read_as<Bits>(pair), read_as<Bits>(pair + kPanel)};
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Bits both = Bits{} + read_as<uint32_t>(x + r * kChunk);
      UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = dot(both, w[v], sums[r][v]);
      asm volatile("" : "+v"(sums[r][0]), "+v"(sums[r][1]));  // or the compiler reorders, and runs out of registers
    }
  } else {
    constexpr bool kIsTall = kRows > most_rows(2);
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      // Load the pair again rather than keep it in registers.
      if constexpr (kIsTall) asm volatile("" : "+r"(pair));
      if constexpr (!kIsTall && kRegisters == 16) asm("" : "+r"(pair));
      const Vec w[2] = {load_weights(pair, odd, 0, scales), load_weights(pair, odd, 1, scales)};
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec one = splat(x[r * kChunk + odd]);
        UNROLL for (int v = 0; v < 2; ++v) add_product<kIsTall>(sums[r][v], one, w[v]);
      }
    }
  }
}

template <class Weight, int kRows, int kPanels>
void multiply_tile(const Tile<Weight>& tile) {
  constexpr int kVectors = 2 * kPanels;
  const auto sum_at = [&](int r, int v) { return tile.sums + (v / 2 * kRows + r) * kPanel + v % 2 * kLanes; };

  Vec sums[kPanels][kRows][2];
  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int v = 0; v < kVectors; ++v) sums[v / 2][r][v % 2] = tile.resume ? load(sum_at(r, v)) : Vec{};

  const Packed<Weight>* x = tile.activations;
  const Weight* pair = tile.weights;
  Ahead ahead = tile.ahead;
  for (int chunk = 0; chunk < tile.depth / kChunk; ++chunk, x += kRows * kChunk) {
    float scales[kPanels][kPanel];
    if constexpr (!kPlain<Weight>) {
      const float* own = tile.weight_scales + (chunk * kChunk >> __builtin_ctz(tile.group)) * kPanel;
      UNROLL for (int v = 0; v < kVectors; ++v)
        store(scales[v / 2] + v % 2 * kLanes, load(own + v / 2 * tile.panel_scales + v % 2 * kLanes) * 256.f);
    }
    const char* far = ahead.take_chunk();
    _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += 2, pair += 2 * kPanel, far += ahead.stride()) {
      UNROLL for (size_t byte = 0; byte < 2 * kRows * sizeof(*x); byte += 64)
        _mm_prefetch(reinterpret_cast<const char*>(x + kRows * (kChunk + k)) + byte, _MM_HINT_T0);
      UNROLL for (int p = 0; p < kPanels; ++p) {
        const Weight* own = pair + p * tile.panel_size;
        // From memory to L2 far ahead, and from L2 to L1 just ahead.
        UNROLL for (int byte = 0; byte < kPairBytes<Weight>; byte += 64) {
          if constexpr (kPanels == 1) _mm_prefetch(far + byte, _MM_HINT_T1);
          _mm_prefetch(reinterpret_cast<const char*>(own) + kNearBytes + byte, _MM_HINT_T0);
        }
        if (kRegisters == 16 && p > 0) asm("" : "+r"(x));  // load the activations again rather than keep them
        accumulate_pair<Weight>(sums[p], x + k, own, scales[p]);
      }
    }
  }

  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int v = 0; v < kVectors; ++v) store(sum_at(r, v), sums[v / 2][r][v % 2]);
}

template <class Weight, int kPanels, int... kIndex>
constexpr auto tile_kernels(std::integer_sequence<int, kIndex...>) {
  return std::array{&multiply_tile<Weight, kIndex + 1, kPanels>...};
}

// Needs rows <= most_rows(kPanels), so that the sums stay in registers.
template <int kPanels, class Weight>
void multiply_tile(int rows, const Tile<Weight>& tile) {
  static constexpr auto kKernels = tile_kernels<Weight, kPanels>(std::make_integer_sequence<int, most_rows(kPanels)>());
  kKernels[rows - 1](tile);
}

}  // namespace specpool
