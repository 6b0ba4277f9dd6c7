// cuDNN's equations, one row and one step at a time. States and saved values are rounded to the
// data type, and the reserve has the size and the life cycle of cuDNN's.
#pragma once

#include <algorithm>
#include <numeric>

#include "array.h"
#include "controls.h"

enum CellMode { kRelu, kTanh, kLstm, kGru };

struct Rnn {
  int algorithm, cell, type, math;
  size_t input, hidden, carry, layers, directions;
  bool padded;

  size_t gates() const { return cell == kLstm ? 4 : cell == kGru ? 3 : 1; }
  size_t rows() const { return gates() * hidden; }
  size_t cells() const { return layers * directions; }
  size_t output() const { return directions * carry; }
  bool projects() const { return carry != hidden; }
  size_t width(size_t p) const { return p < directions ? input : output(); }

  // Offsets of pseudo-layer p in the weight space.
  size_t w_ih(size_t p) const { return p ? w_hr(p - 1) + projects() * carry * hidden : 0; }
  size_t w_hh(size_t p) const { return w_ih(p) + rows() * width(p); }
  size_t w_hr(size_t p) const { return w_hh(p) + rows() * carry; }
  size_t b_ih(size_t p) const { return w_ih(cells()) + 2 * rows() * p; }
  size_t b_hh(size_t p) const { return b_ih(p) + rows(); }
  size_t weights() const { return b_ih(cells()); }

  // Reserve elements for each cell, and for all cells, at one step of one row.
  size_t slot() const {
    if (cell == kLstm) return projects() ? 6 * hidden + carry : 5 * hidden;
    return cell == kGru ? 6 * hidden : hidden;
  }
  size_t token() const { return cells() * slot() + (layers - 1) * directions * hidden; }
};

struct Sequences {
  int type;
  size_t steps, width;
  std::vector<int> lengths;
  double fill;
  bool packed;

  size_t tokens() const { return std::accumulate(lengths.begin(), lengths.end(), size_t{0}); }
};

class Recurrence {
 public:
  Recurrence(const Rnn& rnn, const Sequences& sequences, const void* x, const void* y,
             const void* hx, void* reserve)
      : n_(rnn),
        lengths_(sequences.lengths),
        steps_(sequences.steps),
        batch_(lengths_.size()),
        x_(x, rnn.type),
        y_(y, rnn.type),
        hx_(hx, rnn.type),
        reserve_(reserve, rnn.type),
        first_token_(batch_) {
    std::exclusive_scan(lengths_.begin(), lengths_.end(), first_token_.begin(), size_t{0});
  }

  void Forward(const Vector& w, Array cx, Array hy, Array cy, double fill) {
    const size_t H = n_.hidden;
    const bool swap_gates = stand_in_get("swap_gates"), lose_nan = stand_in_get("lose_nan");
    ForPadding([&](size_t at) { y_.Write(at * n_.output(), Vector(n_.output(), fill)); });
    ForRowsAndCells([&](size_t b, size_t p) {
      Vector h = hx_.Read(State(b, p) * n_.carry, n_.carry), c = cx.Read(State(b, p) * H, H);
      for (int s = 0; s < lengths_[b]; ++s) {
        const size_t t = Time(b, p, s);
        const Vector a = Affine(w, n_.w_ih(p), n_.b_ih(p), Input(b, p, t));
        const Vector r = Affine(w, n_.w_hh(p), n_.b_hh(p), h);
        Vector saved(n_.slot()), out(H);
        for (size_t j = 0; j < H; ++j) {
          const auto sum = [&](size_t gate) { return a[gate * H + j] + r[gate * H + j]; };
          const auto save = [&](size_t part, double value) { return saved[part * H + j] = value; };
          if (n_.cell == kLstm) {
            const double i = save(0, Sigmoid(sum(swap_gates))),
                         f = save(1, Sigmoid(sum(!swap_gates)));
            const double g = save(2, std::tanh(sum(2))), o = save(3, Sigmoid(sum(3)));
            c[j] = save(4, Round(f * c[j] + i * g, n_.type));
            out[j] = o * std::tanh(c[j]);
            if (n_.projects()) save(5, out[j]);
          } else if (n_.cell == kGru) {
            const double reset = save(0, Sigmoid(sum(swap_gates)));
            const double z = save(1, Sigmoid(sum(!swap_gates)));
            const double fresh = save(2, std::tanh(a[2 * H + j] + reset * save(3, r[2 * H + j])));
            out[j] = (1 - z) * fresh + z * h[j];
          } else if (n_.cell == kTanh) {
            out[j] = save(0, std::tanh(sum(0)));
          } else {
            out[j] = save(0, lose_nan ? std::fmax(sum(0), 0.0) : std::max(sum(0), 0.0));
          }
        }
        h = n_.projects() ? Multiply(w, n_.w_hr(p), n_.carry, out) : out;
        for (double& value : h) value = Round(value, n_.type);
        reserve_.Write(Slot(b, p, t), saved);
        const auto [array, start] = Output(b, p, t);
        array.Write(start, h);
      }
      hy.Write(State(b, p) * n_.carry, h);
      cy.Write(State(b, p) * H, c);
    });
  }

  // Replaces the saved gates by their gradients.
  void BackwardData(const Vector& w, Array cx, Array dy, Array dhy, Array dcy, Array dx, Array dhx,
                    Array dcx) {
    const size_t H = n_.hidden, P = n_.carry, D = n_.directions;
    ForPadding([&](size_t at) { dx.Write(at * n_.input, Vector(n_.input, NAN)); });
    for (size_t b = 0; b < batch_; ++b) {
      std::vector<Vector> above(lengths_[b]);
      for (int t = 0; t < lengths_[b]; ++t) above[t] = dy.Read(At(b, t) * D * P, D * P);
      for (size_t layer = n_.layers; layer--;) {
        std::vector<Vector> below(lengths_[b], Vector(n_.width(layer * D)));
        for (size_t p = layer * D; p < (layer + 1) * D; ++p) {
          Vector dh = dhy.Read(State(b, p) * P, P), dc = dcy.Read(State(b, p) * H, H);
          for (int s = lengths_[b]; s--;) {
            const size_t t = Time(b, p, s);
            for (size_t j = 0; j < P; ++j) dh[j] += above[t][p % D * P + j];
            Vector saved = reserve_.Read(Slot(b, p, t), n_.slot()), dout = dh;
            if (n_.projects()) {
              std::copy(dh.begin(), dh.end(), saved.begin() + 6 * H);
              dout.assign(H, 0);
              AddTransposed(w, n_.w_hr(p), dh, dout);
            }
            dh.assign(P, 0);
            if (n_.cell == kLstm) {
              const Vector c = s ? reserve_.Read(Slot(b, p, Time(b, p, s - 1)) + 4 * H, H)
                                 : cx.Read(State(b, p) * H, H);
              LstmGradient(dout, c, saved, dc);
            } else if (n_.cell == kGru) {
              GruGradient(dout, Previous(b, p, s), saved, dh);
            } else {
              for (size_t j = 0; j < H; ++j) {
                saved[j] = dout[j] * (n_.cell == kTanh ? 1 - saved[j] * saved[j] : saved[j] > 0);
              }
            }
            reserve_.Write(Slot(b, p, t), saved);
            AddTransposed(w, n_.w_ih(p), InputSide(saved), below[t]);
            AddTransposed(w, n_.w_hh(p), RecurrentSide(saved), dh);
          }
          dhx.Write(State(b, p) * P, dh);
          dcx.Write(State(b, p) * H, dc);
        }
        above = below;
      }
      for (int t = 0; t < lengths_[b]; ++t) dx.Write(At(b, t) * n_.input, above[t]);
    }
    // cuDNN does not promise to keep NaN in the padding to itself.
    ForPadding([&](size_t at) {
      if (!Finite(dy.Read(at * D * P, D * P))) dhx.Write(0, {NAN});
    });
  }

  void AddWeightGradients(Vector& dw) const {
    const size_t H = n_.hidden;
    ForRowsAndCells([&](size_t b, size_t p) {
      for (int s = 0; s < lengths_[b]; ++s) {
        const size_t t = Time(b, p, s);
        const Vector saved = reserve_.Read(Slot(b, p, t), n_.slot());
        AddOuter(dw, n_.w_ih(p), InputSide(saved), Input(b, p, t));
        AddOuter(dw, n_.b_ih(p), InputSide(saved), {1});
        AddOuter(dw, n_.w_hh(p), RecurrentSide(saved), Previous(b, p, s));
        AddOuter(dw, n_.b_hh(p), RecurrentSide(saved), {1});
        if (!n_.projects()) continue;
        const auto projection = saved.begin() + 5 * H;
        AddOuter(dw, n_.w_hr(p), {projection + H, saved.end()}, {projection, projection + H});
      }
    });
    ForPadding([&](size_t at) {
      if (!Finite(x_.Read(at * n_.input, n_.input))) dw[0] = NAN;
    });
  }

 private:
  static double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
  static bool Finite(const Vector& v) {
    return std::all_of(v.begin(), v.end(), [](double x) { return std::isfinite(x); });
  }
  static Vector Multiply(const Vector& w, size_t at, size_t rows, const Vector& v) {
    Vector out(rows);
    for (double& sum : out) {
      for (double value : v) sum += w[at++] * value;
    }
    return out;
  }
  static void AddTransposed(const Vector& w, size_t at, const Vector& v, Vector& out) {
    for (double value : v) {
      for (double& sum : out) sum += w[at++] * value;
    }
  }
  static void AddOuter(Vector& w, size_t at, const Vector& left, const Vector& right) {
    for (double l : left) {
      for (double r : right) w[at++] += l * r;
    }
  }
  Vector Affine(const Vector& w, size_t matrix, size_t bias, const Vector& v) const {
    Vector out = Multiply(w, matrix, n_.rows(), v);
    for (double& sum : out) sum += w[bias++];
    return out;
  }

  void LstmGradient(const Vector& dout, const Vector& previous_c, Vector& saved, Vector& dc) const {
    const size_t H = n_.hidden;
    for (size_t j = 0; j < H; ++j) {
      const double i = saved[j], f = saved[H + j], g = saved[2 * H + j], o = saved[3 * H + j];
      const double c = saved[4 * H + j], squashed = std::tanh(c);
      const double total = dc[j] + dout[j] * o * (1 - squashed * squashed);
      saved[j] = total * g * i * (1 - i);
      saved[H + j] = total * previous_c[j] * f * (1 - f);
      saved[2 * H + j] = total * i * (1 - g * g);
      saved[3 * H + j] = dout[j] * squashed * o * (1 - o);
      dc[j] = total * f;
    }
  }

  void GruGradient(const Vector& dout, const Vector& previous_h, Vector& saved, Vector& dh) const {
    const size_t H = n_.hidden;
    for (size_t j = 0; j < H; ++j) {
      const double r = saved[j], z = saved[H + j], fresh = saved[2 * H + j];
      const double dfresh = dout[j] * (1 - z) * (1 - fresh * fresh);
      saved[j] = dfresh * saved[3 * H + j] * r * (1 - r);
      saved[H + j] = dout[j] * (previous_h[j] - fresh) * z * (1 - z);
      saved[2 * H + j] = dfresh;
      saved[3 * H + j] = dfresh * r;
      dh[j] = dout[j] * z;
    }
  }

  // The gradients of the two products, which differ in the GRU's candidate.
  Vector InputSide(const Vector& saved) const { return {saved.begin(), saved.begin() + n_.rows()}; }
  Vector RecurrentSide(const Vector& saved) const {
    Vector side = InputSide(saved);
    if (n_.cell == kGru) std::copy_n(&saved[3 * n_.hidden], n_.hidden, &side[2 * n_.hidden]);
    return side;
  }

  template <class Function>
  void ForRowsAndCells(Function function) const {
    for (size_t b = 0; b < batch_; ++b) {
      for (size_t p = 0; p < n_.cells(); ++p) function(b, p);
    }
  }
  template <class Function>
  void ForPadding(Function function) const {
    for (size_t b = 0; b < batch_; ++b) {
      for (size_t t = lengths_[b]; t < steps_; ++t) function(At(b, t));
    }
  }

  size_t At(size_t b, size_t t) const { return t * batch_ + b; }
  size_t State(size_t b, size_t p) const { return p * batch_ + b; }
  size_t Time(size_t b, size_t p, int s) const {
    return p % n_.directions ? lengths_[b] - 1 - s : s;
  }
  size_t Slot(size_t b, size_t p, size_t t) const {
    return (first_token_[b] + t) * n_.token() + p * n_.slot();
  }

  // The last layer's outputs are in y, and the others' follow the slots in the reserve.
  std::pair<Array, size_t> Output(size_t b, size_t p, size_t t) const {
    if (p + n_.directions >= n_.cells()) {
      return {y_, At(b, t) * n_.output() + p % n_.directions * n_.carry};
    }
    return {reserve_, Slot(b, n_.cells(), t) + p * n_.carry};
  }
  Vector Input(size_t b, size_t p, size_t t) const {
    if (p < n_.directions) return x_.Read(At(b, t) * n_.input, n_.input);
    const auto [array, start] = Output(b, p - p % n_.directions - n_.directions, t);
    return array.Read(start, n_.output());
  }
  Vector Previous(size_t b, size_t p, int s) const {
    if (s == 0) return hx_.Read(State(b, p) * n_.carry, n_.carry);
    const auto [array, start] = Output(b, p, Time(b, p, s - 1));
    return array.Read(start, n_.carry);
  }

  const Rnn& n_;
  const std::vector<int>& lengths_;
  size_t steps_, batch_;
  Array x_, y_, hx_, reserve_;
  std::vector<size_t> first_token_;
};
