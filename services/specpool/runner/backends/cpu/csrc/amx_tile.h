// The innermost loop for bfloat16 weights on AMX, which takes them in the layout that they have already.
//
// An output gains kAmxDepth depths at a time, in order, from its own row alone, so it does not depend on its tile.
// That is why a single row runs here too. Activations are stored as [depth / kAmxDepth][rows][kAmxDepth], padded with
// zeros.
#pragma once

#include <algorithm>

#include "amx.h"
#include "tile.h"

namespace specpool {

constexpr int kAmxTileRows = 2 * kAmxRows;

// Sums and weights each take two tiles, one for each half of the panel.
enum AmxTile { kUpperSums = 0, kLowerSums = 2, kUpperRows = 4, kLowerRows = 5, kWeightHalves = 6 };

// Loading shapes is slow and reading them is quick. They are not remembered, since torch may use this thread's tiles.
template <class Tiles>
INLINE void shape_tiles(int rows) {
  const uint8_t upper = std::min(rows, kAmxRows), lower = rows > kAmxRows ? rows - kAmxRows : upper;
  TileShapes shapes{1, 0, {}, {}, {upper, upper, lower, lower, upper, lower, kAmxDepth / 2, kAmxDepth / 2}};
  std::fill_n(shapes.row_bytes, 8, sizeof(Vec));
  const TileShapes current = Tiles::shapes();
  if (std::memcmp(&current, &shapes, sizeof shapes)) Tiles::configure(shapes);
}

// Takes one panel.
template <class Tiles, class Weight>
void multiply_amx_tile(int rows, const Tile<Weight> tile) {
  constexpr size_t kRowBytes = sizeof(Vec), kStride = 2 * kRowBytes;  // of sums and of pairs of weights alike
  const bool is_tall = rows > kAmxRows;
  float *upper = tile.sums, *lower = upper + kAmxRows * kPanel;
  shape_tiles<Tiles>(rows);
  if (tile.resume) {
    Tiles::template load<kUpperSums>(upper, kStride);
    Tiles::template load<kUpperSums + 1>(upper + kLanes, kStride);
  } else {
    Tiles::template zero<kUpperSums>();
    Tiles::template zero<kUpperSums + 1>();
  }
  if (tile.resume && is_tall) {
    Tiles::template load<kLowerSums>(lower, kStride);
    Tiles::template load<kLowerSums + 1>(lower + kLanes, kStride);
  } else {
    Tiles::template zero<kLowerSums>();
    Tiles::template zero<kLowerSums + 1>();
  }

  const Bfloat16* x = tile.activations;
  // Fetches are always spread, a whole chunk at a time. A tile that has only a share to fetch takes a chunk less often.
  const char* due = tile.ahead.next;
  Ahead ahead{due - reinterpret_cast<uintptr_t>(due) % (Ahead::kPages * kStride), kStride, true};
  alignas(64) Bfloat16 padded[kAmxDepth * kPanel];
  for (int k = 0; k < tile.depth; k += kAmxDepth, x += rows * kAmxDepth) {
    // A tile's load waits for all of its rows, and the next load for its product, so weights must be in cache by then.
    for (due += kAmxDepth / 2 * tile.ahead.step; ahead.next < due;) {
      const char* far = ahead.take_chunk();
      UNROLL for (size_t page = 0; page < Ahead::kWindowBytes; page += Ahead::kPageBytes)
        UNROLL for (size_t byte = 0; byte < kStride; byte += 64) _mm_prefetch(far + page + byte, _MM_HINT_T1);
    }
    const Bfloat16* weights = tile.weights + size_t(k) * kPanel;
    if (tile.depth - k < kAmxDepth) {  // what follows the panel may be unmapped, or hold a NaN
      std::fill(std::copy_n(weights, (tile.depth - k) * kPanel, padded), std::end(padded), Bfloat16{});
      weights = padded;
    }
    Tiles::template stream<kUpperRows>(x, kRowBytes);  // so that a slice of weights stays in L1 for the next tile
    Tiles::template load<kWeightHalves>(weights, kStride);
    Tiles::template multiply<kUpperSums, kUpperRows, kWeightHalves>();
    Tiles::template load<kWeightHalves + 1>(weights + kPanel, kStride);
    Tiles::template multiply<kUpperSums + 1, kUpperRows, kWeightHalves + 1>();
    if (!is_tall) continue;
    Tiles::template stream<kLowerRows>(x + kAmxRows * kAmxDepth, kRowBytes);
    Tiles::template multiply<kLowerSums, kLowerRows, kWeightHalves>();
    Tiles::template multiply<kLowerSums + 1, kLowerRows, kWeightHalves + 1>();
  }

  Tiles::template store<kUpperSums>(upper, kStride);
  Tiles::template store<kUpperSums + 1>(upper + kLanes, kStride);
  if (!is_tall) return;
  Tiles::template store<kLowerSums>(lower, kStride);
  Tiles::template store<kLowerSums + 1>(lower + kLanes, kStride);
}

}  // namespace specpool
