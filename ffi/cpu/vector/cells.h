// The cells' equations after the products, and their derivatives. See jax_rnn/cells.py.

#ifndef JAX_RNN_CPU_VECTOR_CELLS_H_
#define JAX_RNN_CPU_VECTOR_CELLS_H_

#include "activations.h"
#include "kernels.h"
#include "vector.h"

namespace jax_rnn {
namespace {

// Calls `body(r, row, unit, lanes)` for each vector of each row.
template <class Step, class Body>
JAX_RNN_INLINE void ForEachUnit(const Step& step, Body body) {
  for (int64_t r = 0; r < step.rows; ++r) {
    const auto row = step.row[r];
    ForEachVector(step.units, [&](int64_t unit, int64_t lanes)
                                  __attribute__((always_inline)) { body(r, row, unit, lanes); });
  }
}

#define JAX_RNN_UNIT_BODY \
  [&](int64_t r, const auto& row, int64_t u, int64_t lanes) __attribute__((always_inline))

JAX_RNN_INLINE void PrefetchSaved(const float* saved, int count, int64_t hidden, Ahead ahead) {
  JAX_RNN_UNROLL
  for (int index = 0; index < count; ++index) Prefetch(saved + index * hidden, ahead.saved);
}

JAX_RNN_INLINE void Emit(const ForwardStep& s, const ForwardRow& row, int64_t u, int64_t lanes,
                         Vec h) {
  Prefetch(row.output + u, s.ahead.output);
  Store(row.h + u, h);
  Store(row.output + u, h, lanes);
}

template <int Count>
JAX_RNN_INLINE void StoreEach(float* to, int64_t stride, int64_t lanes,
                              const Vec (&values)[Count]) {
  JAX_RNN_UNROLL
  for (int index = 0; index < Count; ++index) Store(to + index * stride, values[index], lanes);
}

// The cotangent of h, from the later step and from the output.
JAX_RNN_INLINE Vec Receive(const BackwardStep& s, int64_t r, int64_t u, int64_t lanes) {
  const BackwardRow& row = s.row[r];
  Prefetch(row.d_output + u, s.ahead.output);
  Prefetch(row.previous_h + u, s.ahead.output);
  return Load(s.d_h + r * s.padded + u) + Load(row.d_output + u, lanes);
}

// The steps are taken by value, so that the compiler knows that no store changes them.

template <bool Peephole>
JAX_RNN_INLINE void LstmForward(const ForwardStep s) {
  // In one loop, the wait for c and then for tanh(c) would leave the vector units idle.
  ForEachUnit(
      s, JAX_RNN_UNIT_BODY {
        const float* sums = s.sums + r * s.sums_stride + u;
        float* state = s.c + r * s.padded + u;
        const Vec previous = Load(state);
        Vec i = Load(sums), f = Load(sums + s.gate_stride);
        if constexpr (Peephole) {
          i += Load(s.peephole + u, lanes) * previous;
          f += Load(s.peephole + s.hidden + u, lanes) * previous;
        }
        i = Sigmoid(i);
        f = Sigmoid(f);
        const Vec g = Tanh(Load(sums + 2 * s.gate_stride));
        Store(state, Clamp(f * previous + i * g, -s.cell_clip, s.cell_clip));
        if (s.save) {
          StoreEach(row.saved + u, s.hidden, lanes, {i, f, g});
          Store(row.saved + 4 * s.hidden + u, previous, lanes);
        }
      });
  ForEachUnit(
      s, JAX_RNN_UNIT_BODY {
        const Vec c = Load(s.c + r * s.padded + u);
        Vec o = Load(s.sums + r * s.sums_stride + 3 * s.gate_stride + u);
        if constexpr (Peephole) o += Load(s.peephole + 2 * s.hidden + u, lanes) * c;
        o = Sigmoid(o);
        Emit(s, row, u, lanes, o * Tanh(c));
        if (s.save) {
          Store(row.saved + 3 * s.hidden + u, o, lanes);
          PrefetchSaved(row.saved + u, 5, s.hidden, s.ahead);
        }
      });
}

template <bool Peephole>
JAX_RNN_INLINE void LstmBackward(const BackwardStep s) {
  ForEachUnit(
      s, JAX_RNN_UNIT_BODY {
        auto saved = [&](int index) { return Load(row.saved + index * s.hidden + u, lanes); };
        auto peephole = [&](int index) { return Load(s.peephole + index * s.hidden + u, lanes); };
        const Vec i = saved(0), f = saved(1), g = saved(2), o = saved(3), previous = saved(4);
        PrefetchSaved(row.saved + u, 5, s.hidden, s.ahead);
        const Vec unclipped = f * previous + i * g;
        const Vec c = Clamp(unclipped, -s.cell_clip, s.cell_clip), tanh_c = Tanh(c);
        float* d_state = s.d_c + r * s.padded + u;

        const Vec d_h = Receive(s, r, u, lanes);
        const Vec d_o = d_h * tanh_c * (o * (1.0f - o));
        Vec d_c = Load(d_state) + d_h * o * (1.0f - tanh_c * tanh_c);
        if constexpr (Peephole) d_c += d_o * peephole(2);
        const Vec magnitude = (Vec)((Bits)unclipped & 0x7fffffffu);
        d_c = magnitude > s.cell_clip ? Vec{} : d_c;
        const Vec d_i = d_c * g * (i * (1.0f - i));
        const Vec d_f = d_c * previous * (f * (1.0f - f));
        const Vec d_g = d_c * i * (1.0f - g * g);
        StoreEach(s.d_sums + r * s.sums_stride + u, s.hidden, lanes, {d_i, d_f, d_g, d_o});

        Vec d_previous = d_c * f;
        if constexpr (Peephole) {
          d_previous += d_i * peephole(0) + d_f * peephole(1);
          if (s.d_peephole) {
            auto so_far = [&](int index) {
              return Load(s.d_peephole + index * s.hidden + u, lanes);
            };
            StoreEach(
                s.d_peephole + u, s.hidden, lanes,
                {so_far(0) + d_i * previous, so_far(1) + d_f * previous, so_far(2) + d_o * c});
          }
        }
        Store(d_state, d_previous);
      });
}

JAX_RNN_INLINE void GruForward(const ForwardStep s) {
  ForEachUnit(
      s, JAX_RNN_UNIT_BODY {
        const float* from_x = s.sums + r * s.sums_stride + u;
        const float* from_h = s.recurrent_sums + r * s.sums_stride + u;
        const Vec reset = Sigmoid(Load(from_x) + Load(from_h));
        const Vec z = Sigmoid(Load(from_x + s.gate_stride) + Load(from_h + s.gate_stride));
        const Vec product = Load(from_h + 2 * s.gate_stride);
        const Vec n = Tanh(Load(from_x + 2 * s.gate_stride) + reset * product);
        Emit(s, row, u, lanes, (1.0f - z) * n + z * Load(row.previous_h + u));
        if (s.save) {
          StoreEach(row.saved + u, s.hidden, lanes, {reset, z, n, product});
          PrefetchSaved(row.saved + u, 4, s.hidden, s.ahead);
        }
      });
}

JAX_RNN_INLINE void GruBackward(const BackwardStep s) {
  ForEachUnit(
      s, JAX_RNN_UNIT_BODY {
        auto saved = [&](int index) { return Load(row.saved + index * s.hidden + u, lanes); };
        const Vec reset = saved(0), z = saved(1), n = saved(2), product = saved(3);
        PrefetchSaved(row.saved + u, 4, s.hidden, s.ahead);
        const Vec d_h = Receive(s, r, u, lanes);
        const Vec d_n = d_h * (1.0f - z) * (1.0f - n * n);
        const Vec d_z = d_h * (Load(row.previous_h + u, lanes) - n) * (z * (1.0f - z));
        const Vec d_r = d_n * product * (reset * (1.0f - reset));
        StoreEach(s.d_sums + r * s.sums_stride + u, s.hidden, lanes, {d_r, d_z, d_n});
        StoreEach(s.d_recurrent_sums + r * s.sums_stride + u, s.hidden, lanes,
                  {d_r, d_z, d_n * reset});
        Store(s.d_h + r * s.padded + u, d_h * z);
      });
}

template <bool Relu>
JAX_RNN_INLINE void ElmanForward(const ForwardStep s) {
  ForEachUnit(
      s, JAX_RNN_UNIT_BODY {
        const Vec sum = Load(s.sums + r * s.sums_stride + u);
        Emit(s, row, u, lanes, Relu ? Clamp(sum, 0.0f, __builtin_inff()) : Tanh(sum));
      });
}

template <bool Relu>
JAX_RNN_INLINE void ElmanBackward(const BackwardStep s) {
  ForEachUnit(
      s, JAX_RNN_UNIT_BODY {
        const Vec h = Load(row.saved + u, lanes);
        const Vec d_h = Receive(s, r, u, lanes);
        const Vec d_sum = Relu ? (h > 0.0f ? d_h : Vec{}) : d_h * (1.0f - h * h);
        Store(s.d_sums + r * s.sums_stride + u, d_sum, lanes);
      });
}

#undef JAX_RNN_UNIT_BODY

void StepForward(const ForwardStep& s) {
  switch (s.cell) {
    case Cell::kLstm:
      return s.peephole ? LstmForward<true>(s) : LstmForward<false>(s);
    case Cell::kGru:
      return GruForward(s);
    case Cell::kTanh:
      return ElmanForward<false>(s);
    case Cell::kRelu:
      return ElmanForward<true>(s);
  }
}

void StepBackward(const BackwardStep& s) {
  switch (s.cell) {
    case Cell::kLstm:
      return s.peephole ? LstmBackward<true>(s) : LstmBackward<false>(s);
    case Cell::kGru:
      return GruBackward(s);
    case Cell::kTanh:
      return ElmanBackward<false>(s);
    case Cell::kRelu:
      return ElmanBackward<true>(s);
  }
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_CELLS_H_
