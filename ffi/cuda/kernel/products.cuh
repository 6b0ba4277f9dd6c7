// A table times a matrix that stays on the chip.
//
// If the table is the team's, each block makes its own outputs. If it is the block's own, the block
// makes partial sums of all outputs and sends them to their owners, which moves less when the
// operand is the wider side.
//
// The weights are on the wide side of `mma`, and the rows on its narrow one. The warps are kAcross
// the outputs by kDown the operand, and each has kTiles tiles of 16 outputs by kChunks chunks of 16
// words. Of each, lane 4g + t has outputs 2g and 2g + 1, and words 4t to 4t + 3. It ends with those
// outputs' sums for rows 2t and 2t + 1. That is the layout of `mma` with the outputs and the words
// renumbered, so that neighbours are loaded together. weights.py puts the matrix in this order.
//
// Four of a lane's words are a fragment. The first kHeld are in registers, and the rest in shared
// memory from kWeightsAt.
template <class Operand, class SumsBox, int kSumsAt, int kSumsPitch, int kOwnOutputs, int kAcross,
          int kTiles, int kChunks, int kHeld, int kWeightsAt>
struct Product {
  static constexpr Format kFormat = Operand::kWordFormat;
  static constexpr int kDown = kWarps / kAcross, kOwners = SumsBox::kIsOwn ? 1 : kTeam;
  static constexpr int kFragments = kChunks * kTiles * 2;
  using Sums = float[kRowsPerWarp][kTiles][4];

  Words<4> held[kHeld ? kHeld : 1];

  static DEVICE int first_word(int chunk) {
    return (warp() / kAcross * kChunks + chunk) * 16 + lane() % 4 * 4;
  }

  static DEVICE int shared_place(int number) {
    return kWeightsAt + 4 * ((number - kHeld) * kThreads + thread_index());
  }

  DEVICE void load_weights(const void* weights, int set) {
    const i64 first = (i64{set} * kTeam + rank()) * kFragments * kThreads + thread_index();
    const auto read = [&](int number) {
      Words<4> words = load<Words<4>>(weights, first + number * kThreads);
      if constexpr (kFormat == kTf32) EACH(i, 4) words.at[i] = to_tf32(bits_to_float(words.at[i]));
      return words;
    };
    EACH(number, kHeld) held[number] = read(number);
    EACH(i, kFragments - kHeld) store_shared(shared_place(kHeld + i), read(kHeld + i));
  }

  DEVICE Words<4> fragment(int chunk, int tile, int half) const {
    const int number = (chunk * kTiles + tile) * 2 + half;
    if (number < kHeld) return held[number < kHeld ? number : 0];
    return load_four_shared(shared_place(number));
  }

  DEVICE void on_tensor_cores(const Team& team, Sums& sums) const {
    constexpr bool kTwoChains = kTiles * kRowsPerWarp < 3;  // Each `mma` waits for the last.
    Sums second = {};
    EACH(chunk, kChunks) {
      Words<4> rows[kRowsPerWarp];
      EACH(r, kRowsPerWarp) {
        rows[r] = load_four_shared(Operand::row(team, 8 * r + lane() / 4) + first_word(chunk));
      }
      EACH(half, 2) EACH(tile, kTiles) {
        const Words<4> weights = fragment(chunk, tile, half);
        EACH(r, kRowsPerWarp) {
          auto& chain = (kTwoChains && half ? second : sums)[r][tile];
          const u32 low = rows[r].at[2 * half], high = rows[r].at[2 * half + 1];
          if constexpr (kFormat == kTf32) mma_tf32(chain, weights, low, high);
          if constexpr (kFormat == kBFloat16) mma_bfloat16(chain, weights, low, high);
          if constexpr (kFormat == kFloat16) mma_float16(chain, weights, low, high);
        }
      }
    }
    if constexpr (kTwoChains) {
      EACH(r, kRowsPerWarp) EACH(tile, kTiles) EACH(i, 4) sums[r][tile][i] += second[r][tile][i];
    }
  }

  // Two rows at a time. The four lanes that share outputs add up, and the rows' owner keeps that.
  DEVICE void in_float32(const Team& team, Sums& sums) const {
    ONE_BY_ONE(pair, kRows / 2) {
      float partial[kTiles][4] = {};
      EACH(chunk, kChunks) {
        Words<4> rows[2];
        EACH(n, 2) rows[n] = load_four_shared(Operand::row(team, 2 * pair + n) + first_word(chunk));
        EACH(half, 2) EACH(tile, kTiles) {
          const Words<4> weights = fragment(chunk, tile, half);
          EACH(i, 4) EACH(n, 2) {
            partial[tile][i % 2 * 2 + n] +=
                bits_to_float(weights.at[i]) * bits_to_float(rows[n].at[2 * half + i / 2]);
          }
        }
      }
      EACH(tile, kTiles) EACH(i, 4) {
        const float sum = across_lanes<kSum, 4>(partial[tile][i]);
        EACH(r, kRowsPerWarp) if (pair == 4 * r + lane() % 4) sums[r][tile][i] = sum;
      }
    }
  }

  DEVICE void multiply(const Team& team) const {
    Sums sums = {};
    if constexpr (kFormat == kFloat32) {
      in_float32(team, sums);
    } else {
      on_tensor_cores(team, sums);
    }
    const int part = (SumsBox::kIsOwn ? 0 : rank() * kDown) + warp() / kAcross;
    EACH(r, kRowsPerWarp) EACH(tile, kTiles) EACH(n, 2) {
      const int output = (warp() % kAcross * kTiles + tile) * 16 + lane() / 4 * 2;
      const int row = part * kRows + 8 * r + lane() % 4 * 2 + n;
      if (kAcross * kTiles * 16 == kOwners * kOwnOutputs || output < kOwners * kOwnOutputs) {
        const Words<2> two{float_to_bits(sums[r][tile][n]), float_to_bits(sums[r][tile][2 + n])};
        SumsBox::put(team, output / kOwnOutputs, kSumsAt + row * kSumsPitch + output % kOwnOutputs,
                     two);
      }
    }
  }

  // The parts are added in one order, so results repeat to the bit.
  template <int kFirstOutput, int kWidth>
  static DEVICE float get(const Team& team, int r, int j) {
    using U = Units<kWidth>;
    const int output = kFirstOutput + (kWidth > 1 && U::is_own(j) ? U::in_block(j) : 0);
    const int first = SumsBox::first_word(team) + kSumsAt + row_in_tile(r) * kSumsPitch + output;
    float sum = bits_to_float(load_shared(first));
    EACH(part, kOwners * kDown - 1) {
      sum += bits_to_float(load_shared(first + (part + 1) * kRows * kSumsPitch));
    }
    return sum;
  }
};
