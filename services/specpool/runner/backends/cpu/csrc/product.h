// One matrix times a band of rows: packing the rows into tiles, multiplying some panels, and storing their sums.
#pragma once

#include <algorithm>

#include "amx_tile.h"
#include "model.h"
#include "nibble_tile.h"
#include "scratch.h"

namespace specpool {

// What an adapter adds to one row.
struct Shrunk {
  const Lora* lora;  // or null
  const float* values;
};

struct Product {
  const Matrix* matrix;
  const float* inputs;  // [any][depth]
  int rows;
  float* out;
  const int* picked = nullptr;     // which of the inputs, if not the first
  const Shrunk* shrunk = nullptr;  // by row
};

// What comes before and after the products of one call.
struct Fused {
  const float* norm = nullptr;  // RMSNorm weights for the inputs
  float epsilon = 0;
  // With this, each panel has kLanes gate outputs and then their up outputs, and only what they make is stored.
  const Activation* activation = nullptr;
  bool adds = false;
  float scale = 1;  // of what is added

  size_t width(const Matrix& matrix) const { return activation ? matrix.outputs / 2 : matrix.outputs; }
};

template <class Visitor>
void with_weight_type(Format format, const Visitor& visit) {
  switch (format) {
    case kFloat32: return visit(float{});
    case kBfloat16: return visit(Bfloat16{});
    case kFloat16: return visit(Float16{});
    case kInt8: return visit(int8_t{});
    case kFloat8: return visit(Float8{});
    case kInt4: return visit(Int4{});
    case kMxfp4: return visit(Mxfp4{});
  }
}

// Unpacks one output's weights: an embedding lookup. Embeddings are floats or int8.
inline void read_row(const Matrix& matrix, int row, float* out) {
  with_weight_type(matrix.format, [&](auto type) {
    using Weight = decltype(type);
    if constexpr (kPlain<Weight> || kInteger<Weight>) {
      constexpr int kRun = std::is_same_v<Weight, Bfloat16> || kInteger<Weight> ? 2 : 1;
      const size_t panel = row / kPanel, lane = row % kPanel;
      const Weight* first = static_cast<const Weight*>(matrix.weights) + panel * kPanel * matrix.depth + lane * kRun;
      for (int k = 0; k < matrix.depth; ++k) {
        out[k] = widen(first[k / kRun * kRun * kPanel + k % kRun]);
        if constexpr (kInteger<Weight>)
          out[k] *=
              static_cast<const float*>(matrix.scales)[(panel * matrix.groups() + k / matrix.group) * kPanel + lane];
      }
    }
  });
}

class Band {
 public:
  Band(const Product& product, size_t first_float)
      : product_(product), matrix_(*product.matrix), first_float_(first_float) {}

  int rows() const { return product_.rows; }
  int tiles() const { return ceil_div(rows(), on_amx() ? kAmxTileRows : kTileRows); }
  int panels() const { return ceil_div(matrix_.outputs, kPanel); }
  // How many panels a band of one tile reads at once.
  int stream_panels() const {
    if (on_amx()) return 1;
    int panels = kStreamPanels;
    while (rows() > most_rows(panels)) --panels;
    // 4-bit panels take turns with the registers, so more rows leave room for several too.
    return kLanes == 16 && (matrix_.format == kInt4 || matrix_.format == kMxfp4) ? std::max(panels, 3) : panels;
  }
  // Its share of the call's packing buffer: the activations in any format, and then any scales of theirs.
  size_t floats() const { return size_t(rows()) * matrix_.depth + ceil_div(rows() * matrix_.groups(), 16) * 16; }

  void pack(int tile, const Fused& fused, float* buffer, Scratch& own) const {
    with_weight_type(matrix_.format, [&](auto type) {
      for (int r = 0; r < rows_in(tile); ++r) pack_row<Packed<decltype(type)>>(tile, r, fused, buffer, own);
    });
  }

  void multiply(int first, int count, const Fused& fused, float* buffer, Scratch& own) const {
    float* sums = own.get(size_t(count) * rows() * kPanel);
    with_weight_type(matrix_.format, [&](auto type) {
      tiles() == 1 ? stream<decltype(type)>(first, count, buffer, sums)
                   : block<decltype(type)>(first, count, buffer, sums);
    });
    for (int p = 0; p < count; ++p) finish(first + p, fused, sums + p * rows() * kPanel);
  }

 private:
  static constexpr size_t kStreamAheadBytes =
      kSpreads ? Ahead::kPageBytes + Ahead::kWindowBytes : kLanes / 8 * Ahead::kPageBytes;

  bool on_amx() const { return kHasAmx && matrix_.format == kBfloat16; }
  // AMX's tiles are all full but the last, since a change of shape is slow.
  int first_row(int tile) const { return on_amx() ? std::min(rows(), tile * kAmxTileRows) : rows() * tile / tiles(); }
  int packed_depth() const { return on_amx() ? ceil_div(matrix_.depth, kAmxDepth) * kAmxDepth : matrix_.depth; }
  int rows_in(int tile) const { return first_row(tile + 1) - first_row(tile); }

  template <class Value>
  Value* packed_at(float* buffer, int tile, int k) const {
    constexpr int kDepths = std::is_same_v<Value, Run> ? kRunDepth : 1;
    return reinterpret_cast<Value*>(buffer + first_float_) +
           (size_t(first_row(tile)) * packed_depth() + k * rows_in(tile)) / kDepths;
  }
  float* scales_at(float* buffer, int tile, int k) const {  // of int16 activations: [tile][group][row]
    float* scales = buffer + first_float_ + size_t(rows()) * matrix_.depth;
    return scales + first_row(tile) * matrix_.groups() + k / matrix_.group * rows_in(tile);
  }

  template <class Value>
  void pack_row(int tile, int r, const Fused& fused, float* buffer, Scratch& own) const {
    const int depth = matrix_.depth, rows = rows_in(tile), row = first_row(tile) + r;
    const float* x = product_.inputs + size_t(product_.picked ? product_.picked[row] : row) * depth;
    const float* norm = fused.norm;
    const float scale = norm ? inverse_rms(x, depth, fused.epsilon) : 1.f;
    if (const int32_t* order = matrix_.order) {
      float* ordered = own.get(depth);
      for (int k = 0; k < depth; ++k) ordered[k] = norm ? x[order[k]] * scale * norm[order[k]] : x[order[k]];
      x = ordered, norm = nullptr;
    }
    const auto read = [x, scale, norm](int k) { return norm ? load(x + k) * scale * load(norm + k) : load(x + k); };
    Value* packed = packed_at<Value>(buffer, tile, 0);
    constexpr int kWidth = kHasAmx && std::is_same_v<Value, Bfloat16> ? kAmxDepth : kChunk;
    const auto place = [&](int k) { return packed + (k / kWidth * rows + r) * kWidth + k % kWidth; };
    if constexpr (std::is_same_v<Value, Run>) {
      for (int k = 0; k < depth; k += kRunDepth)
        quantize_run([&](int i) { return read(k + i); }, packed[k / kRunDepth * rows + r]);
    } else if constexpr (std::is_same_v<Value, int16_t>) {
      for (int k = 0; k < depth; k += matrix_.group) {
        const auto read_group = [&](int i) { return read(k + i); };
        scales_at(buffer, tile, k)[r] = quantize_group(read_group, std::min(matrix_.group, depth - k), rows, place(k));
      }
    } else {
      for (int k = 0; k < depth; k += kLanes) store(place(k), read(k));
      for (int k = depth; k < packed_depth(); k += kLanes) store(place(k), Vec{});
    }
  }

  template <class Weight>
  const Weight* weights_at(int panel, int k) const {
    return static_cast<const Weight*>(matrix_.weights) +
           (size_t(panel) * matrix_.depth + k) * kPanel / kWeightsIn<Weight>;
  }

  template <class Weight>
  Tile<Weight> tile_at(float* buffer, int tile, int panel, int k, int depth, float* sums) const {
    const size_t panel_size = size_t(matrix_.depth) * kPanel / kWeightsIn<Weight>,
                 panel_scales = matrix_.groups() * kPanel;
    const auto* scales = static_cast<const Scale<Weight>*>(matrix_.scales);
    if (scales) scales += panel * panel_scales + k / matrix_.group * kPanel;
    return {packed_at<Packed<Weight>>(buffer, tile, k),
            scales_at(buffer, tile, k),
            weights_at<Weight>(panel, k),
            scales,
            panel_size,
            panel_scales,
            depth,
            matrix_.group,
            sums,
            k > 0,
            {}};
  }

  template <class Weight, int kPanels = 1>
  static void run(int rows, int panels, const Tile<Weight>& tile) {
    if constexpr (kWeightsIn<Weight> == 2) {
      multiply_nibbles(rows, panels, tile);
    } else if constexpr (kAmx<Weight>) {
      multiply_amx_tile<AMX_TILES>(rows, tile);
    } else if (panels == kPanels) {
      multiply_tile<kPanels>(rows, tile);
    } else if constexpr (kPanels < kStreamPanels) {
      run<Weight, kPanels + 1>(rows, panels, tile);
    }
  }

  // Few rows: memory sets the pace, so read each weight once, front to back, in as many panels as registers allow.
  template <class Weight>
  void stream(int first, int count, float* buffer, float* sums) const {
    Tile<Weight> tile = tile_at<Weight>(buffer, 0, first, 0, matrix_.depth, sums);
    tile.ahead = {reinterpret_cast<const char*>(tile.weights) + kStreamAheadBytes, kPairBytes<Weight>, kSpreads};
    run(rows(), count, tile);
  }

  // Many rows: every tile reuses a slice of weights from cache, and fetches its part of the next slice meanwhile.
  template <class Weight>
  void block(int first, int count, float* buffer, float* sums) const {
    const int depth = matrix_.depth, tiles = this->tiles();
    const size_t step = ceil_div(kPairBytes<Weight>, tiles);
    for (int k = 0; k < depth; k += kSliceDepth) {
      const int slice = std::min(kSliceDepth, depth - k);
      for (int p = 0; p < count; ++p) {
        const Weight* next = p + 1 < count       ? weights_at<Weight>(first + p + 1, k)
                             : k + slice < depth ? weights_at<Weight>(first, k + slice)
                                                 : weights_at<Weight>(first + count, 0);
        for (int t = 0; t < tiles; ++t) {
          Tile<Weight> tile =
              tile_at<Weight>(buffer, t, first + p, k, slice, sums + (p * rows() + first_row(t)) * kPanel);
          tile.ahead = {reinterpret_cast<const char*>(next) + t * step * (slice / 2), step, false};
          run(rows_in(t), 1, tile);
        }
      }
    }
  }

  void adapt(const Shrunk& shrunk, int panel, Vec (&halves)[2]) const {
    const int rank = shrunk.lora->rank;
    const float* values[2];
    for (int half = 0; half < 2; ++half) values[half] = shrunk.values + matrix_.parts[2 * panel + half] * rank;
    with_weight_type(shrunk.lora->shrink.format, [&](auto type) {
      using Weight = decltype(type);
      if constexpr (kPlain<Weight>) {
        const Weight* weights = static_cast<const Weight*>(shrunk.lora->expand) + size_t(panel) * rank * kPanel;
        for (int i = 0; i < rank; ++i, weights += kPanel) {
          _mm_prefetch(reinterpret_cast<const char*>(weights + 2 * rank * kPanel), _MM_HINT_T0);
          UNROLL for (int half = 0; half < 2; ++half)
            halves[half] = fma(splat(values[half][i]), load(weights + half * kLanes), halves[half]);
        }
      }
    });
  }

  static Vec activate(const Activation& activation, Vec gate, Vec up) {
    const Vec limit = splat(activation.limit);
    gate = min(limit, gate), up = max(-limit, min(limit, up));  // in this order they keep a NaN
    return gate / (1.f + exp(-gate * (activation.slope + activation.cubic * gate * gate))) * (up + activation.offset);
  }

  void finish(int panel, const Fused& fused, const float* sums) const {
    constexpr int kAheadRows = 8;
    const int columns = fused.activation ? kLanes : kPanel;
    for (int r = 0; r < rows(); ++r, sums += kPanel) {
      float* row = product_.out + r * fused.width(matrix_);
      if (r + kAheadRows < rows()) {  // rows lie too far apart for the CPU to foresee the next
        const float* later = row + kAheadRows * fused.width(matrix_) + panel * columns;
        for (int column = 0; column < columns; column += 16) __builtin_prefetch(later + column);
      }
      Vec halves[2] = {load(sums), load(sums + kLanes)};
      for (int half = 0; half < 2 && matrix_.bias; ++half)
        halves[half] += load(matrix_.bias + panel * kPanel + half * kLanes);
      if (product_.shrunk && product_.shrunk[r].lora) adapt(product_.shrunk[r], panel, halves);
      if (fused.activation) {
        store(row + panel * kLanes, activate(*fused.activation, halves[0], halves[1]));
        continue;
      }
      for (int half = 0, column = panel * kPanel; half < 2; ++half, column += kLanes) {
        const Vec v = halves[half] * fused.scale;
        if (column + kLanes <= matrix_.outputs) {
          store(row + column, fused.adds ? load(row + column) + v : v);
        } else {
          for (int i = 0; column + i < matrix_.outputs; ++i)
            row[column + i] = fused.adds ? row[column + i] + v[i] : v[i];
        }
      }
    }
  }

  const Product product_;
  const Matrix& matrix_;
  const size_t first_float_;
};

}  // namespace specpool
