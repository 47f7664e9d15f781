// The few AMX instructions that the kernels use, and their definition in plain C++.
//
// There are eight tiles, each of up to 16 rows of up to 64 bytes. Here a row is always one vector wide.
#pragma once

#include <cstdlib>

#include "simd.h"

namespace specpool {

constexpr int kAmxRows = 16;
constexpr int kAmxDepth = 2 * kLanes;  // the bfloat16s in a row

// As LDTILECFG reads it. A tile that is not in use has neither rows nor bytes.
struct alignas(64) TileShapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileShapes) == 64);

// Assembly rather than intrinsics, which in GCC 12 do not tell the compiler what memory they read.
struct HardwareTiles {
  static INLINE TileShapes shapes() {
    TileShapes shapes;
    asm volatile("sttilecfg %0" : "=m"(shapes));
    return shapes;
  }
  static INLINE void configure(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
  template <int kTile>
  static INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static INLINE void load(const void* from, size_t stride_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride_bytes), "i"(kTile) : "memory");
  }
  // The same, for what should not push other data out of L1.
  template <int kTile>
  static INLINE void stream(const void* from, size_t stride_bytes) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride_bytes), "i"(kTile) : "memory");
  }
  template <int kTile>
  static INLINE void store(void* to, size_t stride_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride_bytes), "i"(kTile) : "memory");
  }
  // Adds a[row][depth] times b[depth / 2][column][2] to sums[row][column].
  template <int kSums, int kA, int kB>
  static INLINE void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  }
};

// The reference for HardwareTiles, which also lets other CPUs test the code around them. It aborts where they would
// fault. Unlike them, it keeps denormal numbers.
class PlainTiles {
 public:
  static TileShapes shapes() { return shapes_; }
  static void configure(const TileShapes& shapes) {
    require(shapes.palette == 1);
    for (int tile = 0; tile < 16; ++tile) {
      require(shapes.rows[tile] <= (tile < 8 ? kAmxRows : 0));
      require(shapes.row_bytes[tile] == (shapes.rows[tile] ? sizeof(Vec) : 0));
    }
    shapes_ = shapes;
    std::memset(tiles_, 0, sizeof tiles_);
  }
  template <int kTile>
  static void zero() {
    std::memset(tiles_[kTile], 0, rows(kTile) * sizeof(Vec));
  }
  template <int kTile>
  static void load(const void* from, size_t stride_bytes) {
    for (int r = 0; r < rows(kTile); ++r)
      tiles_[kTile][r] = read_as<Vec>(static_cast<const char*>(from) + r * stride_bytes);
  }
  template <int kTile>
  static void stream(const void* from, size_t stride_bytes) {
    load<kTile>(from, stride_bytes);
  }
  template <int kTile>
  static void store(void* to, size_t stride_bytes) {
    for (int r = 0; r < rows(kTile); ++r)
      std::memcpy(static_cast<char*>(to) + r * stride_bytes, &tiles_[kTile][r], sizeof(Vec));
  }
  template <int kSums, int kA, int kB>
  static void multiply() {
    static_assert(kSums != kA && kSums != kB && kA != kB);
    require(rows(kSums) == rows(kA) && rows(kB) == kAmxDepth / 2);
    for (int r = 0; r < rows(kSums); ++r) {
      Vec even{}, odd{};
      for (int k = 0; k < kAmxDepth / 2; ++k) {
        const Bits a = Bits{} + ((Bits)tiles_[kA][r])[k], b = (Bits)tiles_[kB][k];
        even = fma((Vec)(a << 16), (Vec)(b << 16), even);
        odd = fma((Vec)(a & 0xffff0000), (Vec)(b & 0xffff0000), odd);
      }
      tiles_[kSums][r] += even + odd;
    }
  }

 private:
  static void require(bool holds) {
    if (!holds) std::abort();
  }
  static int rows(int tile) {
    require(shapes_.rows[tile]);
    return shapes_.rows[tile];
  }

  static inline thread_local TileShapes shapes_;
  static inline thread_local Vec tiles_[8][kAmxRows];
};

}  // namespace specpool
