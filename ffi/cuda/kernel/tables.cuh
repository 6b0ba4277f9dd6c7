// Planes laid side by side in a box, and the two things that read them there apart from products.

enum Format { kFloat32, kTf32, kBFloat16, kFloat16 };  // The first keeps any type's bits.

template <Format kFormat>
constexpr int kPerWord = kFormat == kBFloat16 || kFormat == kFloat16 ? 2 : 1;

template <Format kFormat, class T>
DEVICE u32 packed(T low, T high) {
  if constexpr (kFormat == kFloat32) return to_word(low);
  if constexpr (kFormat == kTf32) return to_tf32(low);
  if constexpr (kFormat == kBFloat16) return to_bfloat16_pair(low, high);
  if constexpr (kFormat == kFloat16) return to_float16_pair(low, high);
}

// A row of kPitch words for each of the tile's. In a block's own box it has only the block's units.
template <class Box, int kAt, int kPitch, Format kFormat>
struct Table {
  static constexpr Format kWordFormat = kFormat;

  static DEVICE int row(const Team& team, int number) {
    return Box::first_word(team) + kAt + number * kPitch;
  }

  // Every block puts all the units that it owns, and zeros for those that do not exist.
  template <int kFirstWord, class T, int kWidth>
  static DEVICE void put(const Team& team, const Plane<T, kWidth>& plane) {
    using U = Units<kWidth>;
    constexpr int kStep = kPerWord<kFormat>;
    EACH_UNIT(kWidth) {
      const T value = U::exists(j) ? plane(r, j) : T(0);
      const int first = kAt + row_in_tile(r) * kPitch + kFirstWord;
      const int unit = Box::kIsOwn ? U::in_block(j) : U::in_plane(j);
      if constexpr (Box::kIsOwn && kStep == 1) {
        if (U::is_own(j)) Box::put(team, 0, first + unit, Words<1>{packed<kFormat>(value, value)});
      } else {
        T four[4];
        EACH(i, 4) four[i] = from_lane(value, lane() / 4 * 4 + i);
        Words<4 / kStep> words;
        EACH(i, 4 / kStep) {
          words.at[i] = packed<kFormat>(four[i * kStep], four[i * kStep + kStep - 1]);
        }
        if (U::is_own(j)) put_for_all<Box, 4>(team, first + unit / 4 * 4 / kStep, words);
      }
    }
  }

  // Reduces kCount of a row's words. `places` says which, for each of the plane's columns.
  template <class T, Reduction kKind, int kCount, int kWidth>
  static DEVICE T look_up(const Team& team, const void* places, int r, int j) {
    const auto entry = [&](int i) {
      const int place = load<int>(places, i * kWidth + Units<kWidth>::column(j));
      return from_word<T>(load_shared(row(team, row_in_tile(r)) + place));
    };
    T result = entry(0);
    ONE_BY_ONE(i, kCount - 1) result = combine<kKind>(result, entry(i + 1));
    return result;
  }
};

// Reducing along a row goes over a thread's units, then the warp's lanes, then the team's blocks.

template <Reduction kKind, class T, int kWidth>
DEVICE T across_units(const Plane<T, kWidth>& plane, int r, T result) {
  EACH(j, Units<kWidth>::kPerLane) {
    if (Units<kWidth>::exists(j)) result = combine<kKind>(result, plane(r, j));
  }
  return result;
}

// Over each kLanes neighbours, a power of two. All get the same bits.
template <Reduction kKind, int kLanes = 32, class T>
DEVICE T across_lanes(T value) {
  EACH(bit, 5) if (1 << bit < kLanes) {
    value = combine<kKind>(value, from_lane(value, lane() ^ 1 << bit));
  }
  return value;
}

template <class Box, int kAt, Reduction kKind>
struct AcrossBlocks {
  static constexpr int kLanes = kTeam > 16  ? 32
                                : kTeam > 8 ? 16
                                : kTeam > 4 ? 8
                                : kTeam > 2 ? 4
                                            : 2;

  template <class T>
  static DEVICE void put(const Team& team, const Plane<T, 1>& own) {
    EACH(r, kRowsPerWarp) {
      const int word = kAt + row_in_tile(r) * kTeam + rank();
      put_for_all<Box, 32>(team, word, Words<1>{to_word(own(r, 0))});
    }
  }

  template <class T>
  static DEVICE T get(const Team& team, int r, T result) {
    const int first = Box::first_word(team) + kAt + row_in_tile(r) * kTeam;
    EACH(i, (kTeam + kLanes - 1) / kLanes) {
      const int peer = i * kLanes + lane() % kLanes;
      if (peer < kTeam) result = combine<kKind>(result, from_word<T>(load_shared(first + peer)));
    }
    return across_lanes<kKind, kLanes>(result);
  }
};
