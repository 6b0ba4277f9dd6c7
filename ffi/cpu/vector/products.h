// Matrix products, and the packing of their right-hand sides.

#ifndef JAX_RNN_CPU_VECTOR_PRODUCTS_H_
#define JAX_RNN_CPU_VECTOR_PRODUCTS_H_

#include "kernels.h"
#include "vector.h"

namespace jax_rnn {
namespace {

// A tile of 6 rows holds 6 sums and one weight for each vector of its strip, and one broadcast.
constexpr int kStripVectors = kRegisters / 8;
constexpr int kStrip = kStripVectors * kLanes;
// Narrower strips take more rows, until addressing them runs out of integer registers.
constexpr int TileRows(int vectors) { return vectors == kStripVectors ? 6 : 8; }

// Two units with a latency of four cycles need this many independent sums to stay busy.
constexpr int kSumsInFlight = 8;
// So many rows of a stay in the second cache while all strips pass over them.
constexpr int64_t kRowBlock = 192;

struct Tile {
  int64_t depth;
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  int64_t b_stride;
  const float* start;
  int64_t start_stride;
  float* c;
  int64_t c_stride;
  int64_t last_lanes;  // Columns in the last vector.
  uintptr_t ahead;     // Each step of depth fetches one line from here on, for a later tile.
};

template <int Rows, int Vectors>
void MultiplyTile(const Tile& tile) {
  // A tile with few sums keeps several sets of them, and gives each every Sets-th step of depth.
  constexpr int Sets = Rows * Vectors >= kSumsInFlight ? 1 : Rows * Vectors > 2 ? 2 : 4;
  Vec sum[Sets][Rows][Vectors] = {};
  const float *a = tile.a, *b = tile.b;
  const int64_t row_stride = tile.a_row_stride;
  uintptr_t ahead = tile.ahead;
  auto add_step = [&](Vec(&to)[Rows][Vectors]) __attribute__((always_inline)) {
    Vec weight[Vectors];
    JAX_RNN_UNROLL
    for (int v = 0; v < Vectors; ++v) weight[v] = Load(b + v * kLanes);
    JAX_RNN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = Broadcast(a[r * row_stride]);
      JAX_RNN_UNROLL
      for (int v = 0; v < Vectors; ++v) to[r][v] += factor * weight[v];
    }
    if constexpr (Rows >= 4) {  // Lower tiles are already waiting for their own weights.
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += kLineFloats * sizeof(float);
    }
    a += tile.a_depth_stride;
    b += tile.b_stride;
  };

  JAX_RNN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    JAX_RNN_UNROLL
    for (int v = 0; v < Vectors * kLanes; v += kLineFloats) {
      __builtin_prefetch(tile.c + r * tile.c_stride + v, 1);
    }
  }
  int64_t left = tile.depth;
  for (; left >= Sets; left -= Sets) {
    JAX_RNN_UNROLL
    for (int set = 0; set < Sets; ++set) add_step(sum[set]);
  }
  if constexpr (Sets > 1) {
    for (; left > 0; --left) add_step(sum[0]);
  }

  const Tile end = tile;  // Stores through c could otherwise change the tile, for all we know.
  JAX_RNN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    JAX_RNN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t lanes = v + 1 < Vectors ? kLanes : end.last_lanes;
      Vec total = sum[0][r][v];
      JAX_RNN_UNROLL
      for (int set = 1; set < Sets; ++set) total += sum[set][r][v];
      if (end.start) total += Load(end.start + r * end.start_stride + v * kLanes, lanes);
      Store(end.c + r * end.c_stride + v * kLanes, total, lanes);
    }
  }
}

using TileFunction = void (*)(const Tile&);
constexpr int kMostTileRows = TileRows(0);

template <int... Index>
TileFunction TileFor(int64_t rows, int64_t vectors, std::integer_sequence<int, Index...>) {
  static constexpr TileFunction table[] = {
      MultiplyTile<Least(Index % kMostTileRows + 1, TileRows(Index / kMostTileRows + 1)),
                   Index / kMostTileRows + 1>...};
  return table[(vectors - 1) * kMostTileRows + rows - 1];
}

// Cuts `rows` into tiles of nearly equal height, since a last short one would be slow, and calls
// `body(index, first_row, height)` for each.
template <class Body>
JAX_RNN_INLINE void ForEachTile(int rows, int most, Body body) {
  const int tiles = (rows + most - 1) / most, low = rows / tiles, taller = rows % tiles;
  for (int index = 0, first = 0; index < tiles; ++index) {
    const int height = low + (index < taller);
    body(index, first, height);
    first += height;
  }
}

// Inlined, because copying a struct that was just filled in stalls until those stores have landed.
JAX_RNN_INLINE void MultiplyStrip(Tile tile, int rows, int vectors) {
  const int most = TileRows(vectors), lines = (vectors * kLanes + kLineFloats - 1) / kLineFloats;
  if (rows <= most) tile.ahead = reinterpret_cast<uintptr_t>(tile.b);  // No time to spare.
  ForEachTile(rows, most, [&](int index, int, int height) __attribute__((always_inline)) {
    TileFor(height, vectors,
            std::make_integer_sequence<int, kStripVectors * kMostTileRows>())(tile);
    tile.a += height * tile.a_row_stride;
    tile.c += height * tile.c_stride;
    if (tile.start) tile.start += height * tile.start_stride;
    if (index + 1 < lines) tile.ahead += tile.depth * kLineFloats * sizeof(float);
  });
}

void MultiplyInStrips(const Product& p) {
  const int64_t strips = (p.columns + kStrip - 1) / kStrip;
  const int64_t depth_blocks = (p.depth + kDepthBlock - 1) / kDepthBlock;
  const int64_t depth_block = depth_blocks == 1 ? p.depth : (p.depth - 1) / depth_blocks + 1;
  auto strip_at = [&](int64_t strip) { return strip * kStrip * (p.b_stride ? 1 : p.depth); };
  const int64_t turn = p.descending ? -1 : 1;

  for (int64_t row = 0; row < p.rows; row += kRowBlock) {
    for (int64_t i = 0, strip = p.descending ? strips - 1 : 0; i < strips; ++i, strip += turn) {
      const int64_t column = strip * kStrip, width = Least(kStrip, p.columns - column);
      const int64_t vectors = VectorsFor(width);
      Tile tile;
      tile.a_row_stride = p.a_row_stride;
      tile.a_depth_stride = p.a_depth_stride;
      tile.b_stride = p.b_stride ? p.b_stride : vectors * kLanes;
      tile.start = p.start ? p.start + row * p.start_stride + column : nullptr;
      tile.start_stride = p.start_stride;
      tile.c = p.c + row * p.c_stride + column;
      tile.c_stride = p.c_stride;
      tile.last_lanes = width - (vectors - 1) * kLanes;
      for (int64_t k = 0; k < p.depth; k += depth_block) {
        tile.depth = Least(depth_block, p.depth - k);
        tile.a = p.a + row * p.a_row_stride + k * p.a_depth_stride;
        tile.b = p.b + strip_at(strip) + k * tile.b_stride;
        const int64_t next = k + tile.depth < p.depth
                                 ? strip_at(strip) + (k + tile.depth) * tile.b_stride
                                 : strip_at(i + 1 < strips ? strip + turn : strip);
        tile.ahead = reinterpret_cast<uintptr_t>(p.b + next);
        MultiplyStrip(tile, Least(kRowBlock, p.rows - row), vectors);
        tile.start = tile.c;
        tile.start_stride = tile.c_stride;
      }
    }
  }
}

// For a b that is read where it lies, whose whole strip would touch a new page every row or two.
void MultiplyInBands(Product p) {
  constexpr int64_t kBand = 64;
  for (; p.depth > kBand; p.depth -= kBand) {
    Product band = p;
    band.depth = kBand;
    MultiplyInStrips(band);
    p.a += kBand * p.a_depth_stride;
    p.b += kBand * p.b_stride;
    p.start = p.c;
    p.start_stride = p.c_stride;
  }
  MultiplyInStrips(p);
}

void Multiply(const Product& p) { p.b_stride ? MultiplyInBands(p) : MultiplyInStrips(p); }

// Where a vector of columns begins in a packed matrix, and the distance to its next row.
struct Place {
  int64_t offset, stride;
};

JAX_RNN_INLINE Place PlaceOf(int64_t column, int64_t depth, int64_t columns) {
  const int64_t first = column / kStrip * kStrip;
  return {first * depth + column - first, Least(kStrip, VectorsFor(columns) * kLanes - first)};
}

void PackRow(const float* row, int64_t index, int64_t depth, int64_t columns, float* packed) {
  int64_t column = 0;
  for (; column + kStrip <= columns; column += kStrip) {
    float* to = packed + column * depth + index * kStrip;
    JAX_RNN_UNROLL
    for (int v = 0; v < kStrip; v += kLanes) Store(to + v, Load(row + column + v));
  }
  for (; column < columns; column += kLanes) {
    const Place place = PlaceOf(column, depth, columns);
    const Vec values = Load(row + column, Least(kLanes, columns - column));
    Store(packed + place.offset + index * place.stride, values);
  }
}

void PackTransposed(const float* source, int64_t count, int64_t first, int64_t depth,
                    int64_t columns, float* packed) {
  ForEachVector(count, [&](int64_t column, int64_t width) __attribute__((always_inline)) {
    const Place place = PlaceOf(first + column, depth, columns);
    ForEachVector(depth, [&](int64_t k, int64_t height) __attribute__((always_inline)) {
      Vec square[kLanes];
      JAX_RNN_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        square[j] = j < width ? Load(source + (column + j) * depth + k, height) : Vec{};
      }
      // The next vector's rows, as one run: the processor follows so many short ones badly.
      JAX_RNN_UNROLL
      for (int line = 0; line < kLanes * kLanes; line += kLineFloats) {
        Prefetch(source, (column + kLanes) * depth + k * kLanes + line);
      }
      Transpose(square);
      JAX_RNN_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        if (j < height) Store(packed + place.offset + (k + j) * place.stride, square[j]);
      }
    });
  });
}

void AddRows(const float* rows, int64_t count, int64_t stride, int64_t columns, float* sum) {
  constexpr int64_t kRowsAtOnce = 8;  // As many streams as a prefetcher follows well.
  for (int64_t first = 0; first < count; first += kRowsAtOnce) {
    const int64_t last = Least(count, first + kRowsAtOnce);
    ForEachVector(columns, [&](int64_t column, int64_t lanes) __attribute__((always_inline)) {
      Vec total = {};
      for (int64_t row = first; row < last; ++row)
        total += Load(rows + row * stride + column, lanes);
      Store(sum + column, total + Load(sum + column, lanes), lanes);
    });
  }
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_PRODUCTS_H_
