// The device's conversions, and what the lanes of a warp do together.
#include <algorithm>
#include <array>
#include <cmath>

#include "machine.h"

using namespace simulator;

namespace {

struct alignas(16) FourWords {
  u32 at[4];
};

u32 BitsOf(float value) { return __builtin_bit_cast(u32, value); }
float FloatOf(u32 word) { return __builtin_bit_cast(float, word); }

// Shows a lane's words to its warp, and returns everyone's.
auto& Show(std::initializer_list<u32> words) {
  Thread& me = *machine.me;
  Warp& warp = me.block->warps[me.index / 32];
  auto& shown = warp.shown[me.turn ^= 1];
  std::copy(words.begin(), words.end(), shown[me.index % 32]);
  Pass(warp.gate, 32);
  return shown;
}

struct Holder {
  int lane, value;
};

// Who holds each element of a matrix, given the strides of CUTLASS's `MMA_Traits` for sm_80. A lane
// is 4 by 8, a lane's values are 2 by 2 by 2 at most, and a matrix's first axis is its fastest.
std::array<Holder, 256> Holders(std::array<int, 2> of_lanes, std::vector<int> of_values) {
  std::array<Holder, 256> holders{};
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 1 << of_values.size(); ++value) {
      int element = lane % 4 * of_lanes[0] + lane / 4 * of_lanes[1];
      for (size_t bit = 0; bit < of_values.size(); ++bit) {
        element += (value >> bit & 1) * of_values[bit];
      }
      holders[element] = {lane, value};
    }
  }
  return holders;
}

template <int kPerWord>
void Multiply(float (&sums)[4], FourWords a, u32 b0, u32 b1, float (*decode)(u32)) {
  static const auto of_a =
      kPerWord == 1 ? Holders({16, 1}, {8, 64}) : Holders({32, 1}, {16, 8, 128});
  static const auto of_b = kPerWord == 1 ? Holders({8, 1}, {32}) : Holders({16, 1}, {8, 64});
  const auto& shown = Show({a.at[0], a.at[1], a.at[2], a.at[3], b0, b1});
  const auto read = [&](Holder holder, int first_word) {
    const u32 word = shown[holder.lane][first_word + holder.value / kPerWord];
    return decode(word >> 16 * (holder.value % kPerWord));
  };
  const int lane = machine.me->index % 32;
  for (int value = 0; value < 4; ++value) {
    const int element = lane % 4 * 32 + lane / 4 + value % 2 * 16 + value / 2 * 8;
    for (int k = 0; k < 8 * kPerWord; ++k) {
      sums[value] += read(of_a[element % 16 + 16 * k], 0) * read(of_b[element / 16 + 8 * k], 4);
    }
  }
}

u32 ToBFloat16(float value) {
  const u32 word = BitsOf(value);
  return std::isnan(value) ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

u32 ToFloat16(float value) { return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value)); }

}  // namespace

extern "C" {

u32 word_from_lane(u32 word, int lane) { return Show({word})[lane][0]; }

// Ties go away from zero.
u32 to_tf32(float value) {
  return std::isnan(value) ? 0x7fffffff : (BitsOf(value) + 0x1000) & ~0x1fff;
}
u32 to_bfloat16_pair(float low, float high) { return ToBFloat16(low) | ToBFloat16(high) << 16; }
u32 to_float16_pair(float low, float high) { return ToFloat16(low) | ToFloat16(high) << 16; }
float from_float16(uint16_t half) { return __builtin_bit_cast(_Float16, half); }

void mma_tf32(float (&sums)[4], FourWords a, u32 b0, u32 b1) {
  Multiply<1>(sums, a, b0, b1, [](u32 word) { return FloatOf(word & ~0x1fff); });
}

void mma_bfloat16(float (&sums)[4], FourWords a, u32 b0, u32 b1) {
  Multiply<2>(sums, a, b0, b1, [](u32 word) { return FloatOf(word << 16); });
}

void mma_float16(float (&sums)[4], FourWords a, u32 b0, u32 b1) {
  Multiply<2>(sums, a, b0, b1, [](u32 word) { return from_float16(word); });
}

float erfinvf(float value) {
  if (!(std::abs(value) < 1)) return std::abs(value) == 1 ? value * INFINITY : NAN;
  double low = -6, high = 6;
  for (int halving = 0; halving < 80; ++halving) {
    const double middle = (low + high) / 2;
    (std::erf(middle) < value ? low : high) = middle;
  }
  return low;
}

}  // extern "C"
