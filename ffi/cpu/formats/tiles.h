// The loops of a matrix product, for any format.
//
// A format has:
//   Arithmetic  How a tile multiplies. See FloatArithmetic.
//   kValues     How many steps of depth a word of b holds.
//   Narrow      Readies some rows of a, in the product's spare room if need be.

#ifndef JAX_RNN_CPU_FORMATS_TILES_H_
#define JAX_RNN_CPU_FORMATS_TILES_H_

#include "../vector/vector.h"
#include "products.h"

namespace jax_rnn {
namespace {

// A tile of 6 rows holds 6 sums and one weight for each vector of its strip, and one broadcast.
constexpr int kStripVectors = kRegisters / 8;
constexpr int kStrip = kStripVectors * kLanes;

// Two units with a latency of four cycles need this many independent sums to stay busy.
constexpr int kSumsInFlight = 8;

// What int8 knows of a row of a, beside its words. See int8.h.
struct RowCode {
  float scale;
  uint32_t excess;
  int64_t remainder_count;
  const float* remainders;
};

// Some rows of a, as a tile reads them.
struct Factors {
  const float* data;
  int64_t row_stride, depth_stride;
};

struct Tile {
  int64_t depth;  // In words of b.
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  int64_t b_stride;
  int64_t b_panel_stride;  // From a column of b to the one kPanel further on.
  const float* start;
  int64_t start_stride;
  float* c;
  int64_t c_stride;
  int64_t last_lanes;  // Columns in the last vector.
  uintptr_t ahead;     // Each step of depth fetches one line from here on, for a later tile.
  const RowCode* codes = nullptr;
  const float* scales = nullptr;
};

JAX_RNN_INLINE Vec LoadWords(const float* b, int64_t panel_stride, int vector) {
  return Load(b + vector * kLanes / kPanel * panel_stride + vector * kLanes % kPanel);
}

// The word at `from`, bit for bit, all along a vector.
JAX_RNN_INLINE Bits BroadcastWord(const float* from) {
  uint32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return Bits{} + word;
}

template <class Arithmetic, int Rows, int Vectors>
void MultiplyTile(const Tile& tile) {
  using Sum = typename Arithmetic::Sum;
  // A tile with few sums keeps several sets of them, and gives each every Sets-th step of depth.
  constexpr int Sets = Rows * Vectors >= kSumsInFlight ? 1 : Rows * Vectors > 2 ? 2 : 4;
  Sum sum[Sets][Rows][Vectors] = {};
  const float *a = tile.a, *b = tile.b;
  const int64_t row_stride = tile.a_row_stride, panel_stride = tile.b_panel_stride;
  uintptr_t ahead = tile.ahead;
  auto add_step = [&](Sum(&to)[Rows][Vectors]) __attribute__((always_inline)) {
    JAX_RNN_UNROLL
    for (int pass = 0; pass < Arithmetic::kPasses; ++pass) {
      if (pass > 0) asm volatile("" : "+r"(b));  // Loading the words again takes no registers.
      Sum weight[Vectors];
      JAX_RNN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        weight[v] = Arithmetic::Weight(LoadWords(b, panel_stride, v), pass);
      }
      JAX_RNN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Sum factor = (Sum)BroadcastWord(a + r * row_stride);
        JAX_RNN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          to[r][v] = Arithmetic::Add(to[r][v], weight[v], factor);
#if defined(__AVX2__)
          // Or GCC mixes the passes, and runs out of registers.
          if constexpr (Arithmetic::kPasses > 1) asm volatile("" : "+v"(to[r][v]));
#endif
        }
      }
      a += tile.a_depth_stride;
    }
    if constexpr (Rows >= 4) {  // Lower tiles are already waiting for their own weights.
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += kLineFloats * sizeof(float);
    }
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
    Sum row[Vectors];
    JAX_RNN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      row[v] = sum[0][r][v];
      JAX_RNN_UNROLL
      for (int set = 1; set < Sets; ++set) row[v] += sum[set][r][v];
    }
    if constexpr (Arithmetic::kIsScaled) Arithmetic::Finish(end, end.codes[r], row);
    JAX_RNN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t lanes = v + 1 < Vectors ? kLanes : end.last_lanes;
      Vec total = (Vec)row[v];
      if (end.start) total += Load(end.start + r * end.start_stride + v * kLanes, lanes);
      Store(end.c + r * end.c_stride + v * kLanes, total, lanes);
    }
  }
}

using TileFunction = void (*)(const Tile&);
constexpr int kMostTileRows = 8;

template <class Arithmetic, int... Index>
TileFunction TileFor(int64_t rows, int64_t vectors, std::integer_sequence<int, Index...>) {
  static constexpr TileFunction table[] = {
      MultiplyTile<Arithmetic,
                   Least(Index % kMostTileRows + 1, Arithmetic::Rows(Index / kMostTileRows + 1)),
                   Index / kMostTileRows + 1>...};
  return table[(vectors - 1) * kMostTileRows + rows - 1];
}

// Cuts `rows` into tiles of nearly equal height, since a last short one would be slow, and calls
// `body(index, first_row, height)` for each.
template <class Body>
JAX_RNN_INLINE void ForEachTile(int rows, int most, Body body) {
  if (rows <= most) return body(0, 0, rows);  // A small step would notice the divisions.
  const int tiles = (rows + most - 1) / most, low = rows / tiles, taller = rows % tiles;
  for (int index = 0, first = 0; index < tiles; ++index) {
    const int height = low + (index < taller);
    body(index, first, height);
    first += height;
  }
}

// Inlined, because copying a struct that was just filled in stalls until those stores have landed.
template <class Arithmetic>
JAX_RNN_INLINE void MultiplyStrip(Tile tile, int rows, int vectors) {
  const int most = Arithmetic::Rows(vectors);
  const int lines = (vectors * kLanes + kLineFloats - 1) / kLineFloats;
  const int64_t to_next_lines =
      tile.b_panel_stride == kPanel ? tile.depth * kLineFloats : tile.b_panel_stride;
  if (rows <= most) tile.ahead = reinterpret_cast<uintptr_t>(tile.b);  // No time to spare.
  ForEachTile(rows, most, [&](int index, int, int height) __attribute__((always_inline)) {
    TileFor<Arithmetic>(height, vectors,
                        std::make_integer_sequence<int, kStripVectors * kMostTileRows>())(tile);
    tile.a += height * tile.a_row_stride;
    tile.c += height * tile.c_stride;
    if (tile.start) tile.start += height * tile.start_stride;
    if constexpr (Arithmetic::kIsScaled) tile.codes += height;
    if (index + 1 < lines) tile.ahead += to_next_lines * sizeof(float);
  });
}

// `rows` rows of the product from `row` on, in one run of its columns.
template <class Arithmetic>
JAX_RNN_INLINE void MultiplyRun(const Product& p, int64_t words, const ColumnRun& run, int64_t row,
                                int64_t rows, const Factors& a, const RowCode* codes) {
  const int64_t strips = (run.count + kStrip - 1) / kStrip;
  const int64_t blocks = Arithmetic::kIsScaled ? 1 : (words + kDepthBlock - 1) / kDepthBlock;
  const int64_t depth_block = blocks == 1 ? words : (words - 1) / blocks + 1;
  auto strip_at = [&](int64_t strip) {
    const int64_t column = run.first + strip * kStrip;
    if (p.panels) return column / kPanel * kPanel * words + column % kPanel;
    return p.b_stride ? column : column * words;
  };
  const int64_t turn = p.descending ? -1 : 1;

  for (int64_t i = 0, strip = p.descending ? strips - 1 : 0; i < strips; ++i, strip += turn) {
    const int64_t column = strip * kStrip, width = Least(kStrip, run.count - column);
    const int64_t vectors = VectorsFor(width);
    Tile tile;
    tile.a_row_stride = a.row_stride;
    tile.a_depth_stride = a.depth_stride;
    tile.b_stride = p.panels ? kPanel : p.b_stride ? p.b_stride : vectors * kLanes;
    tile.b_panel_stride = p.panels ? kPanel * words : kPanel;
    tile.start = p.start ? p.start + row * p.start_stride + run.to + column : nullptr;
    tile.start_stride = p.start_stride;
    tile.c = p.c + row * p.c_stride + run.to + column;
    tile.c_stride = p.c_stride;
    tile.last_lanes = width - (vectors - 1) * kLanes;
    if constexpr (Arithmetic::kIsScaled) {
      tile.codes = codes;
      // In strips, the scales follow the words.
      const float* scales = p.panels ? p.panels->scales : p.b + words * InWhole(kLanes, p.columns);
      tile.scales = scales + run.first + column;
    }
    for (int64_t k = 0; k < words; k += depth_block) {
      tile.depth = Least(depth_block, words - k);
      tile.a = a.data + k * Arithmetic::kPasses * a.depth_stride;
      tile.b = p.b + strip_at(strip) + k * tile.b_stride;
      const int64_t next = k + tile.depth < words
                               ? strip_at(strip) + (k + tile.depth) * tile.b_stride
                               : strip_at(i + 1 < strips ? strip + turn : strip);
      tile.ahead = reinterpret_cast<uintptr_t>(p.b + next);
      MultiplyStrip<Arithmetic>(tile, rows, vectors);
      tile.start = tile.c;
      tile.start_stride = tile.c_stride;
    }
  }
}

template <class Format>
void MultiplyInStrips(const Product& p) {
  using Arithmetic = typename Format::Arithmetic;
  const int64_t words = (p.depth + Format::kValues - 1) / Format::kValues;
  const ColumnRun whole = {0, p.columns, 0};
  const ColumnRun* const runs = p.panels ? p.panels->runs : &whole;
  const int count = p.panels ? p.panels->run_count : 1;
  RowCode codes[Arithmetic::kIsScaled ? kRowBlock : 1];
  for (int64_t row = 0; row < p.rows; row += kRowBlock) {
    const int64_t rows = Least(kRowBlock, p.rows - row);
    const Factors a = Format::Narrow(p, p.a + row * p.a_row_stride, rows, codes);
    for (int index = 0; index < count; ++index) {
      const ColumnRun& run = runs[p.descending ? count - 1 - index : index];
      MultiplyRun<Arithmetic>(p, words, run, row, rows, a, codes);
    }
  }
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_FORMATS_TILES_H_
