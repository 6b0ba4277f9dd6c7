// Which thread holds what. A team of kTeam blocks takes a tile of rows through all steps.
//
// A plane is some columns of a vector, for the tile's rows. Each block owns a range of its units.
// Warp w has rows w and w + 8, and lane l has the block's units l, l + 32 and so on. So planes of
// one width line up, and arithmetic on them needs no other thread. Every thread has the whole of a
// plane that is one column wide.

constexpr int kWarps = kThreads / 32, kRows = kWarps * kRowsPerWarp;

DEVICE int lane() { return thread_index() % 32; }
DEVICE int warp() { return thread_index() / 32; }
DEVICE int rank() { return block_index() % kTeam; }
DEVICE int row_in_tile(int r) { return warp() + kWarps * r; }

template <int kWidth>
struct Units {
  static constexpr int kOwn = (kWidth + 4 * kTeam - 1) / (4 * kTeam) * 4;  // As in layout.py.
  static constexpr int kPerLane = (kOwn + 31) / 32;

  static DEVICE int in_block(int j) { return lane() + 32 * j; }
  static DEVICE int in_plane(int j) { return rank() * kOwn + in_block(j); }
  static DEVICE bool is_own(int j) { return kOwn % 32 == 0 || in_block(j) < kOwn; }
  static DEVICE bool exists(int j) {
    return is_own(j) && (kOwn * kTeam == kWidth || in_plane(j) < kWidth);
  }
  // A thread with no unit computes the first, and nobody reads its result.
  static DEVICE int column(int j) { return kWidth > 1 && exists(j) ? in_plane(j) : 0; }
};

template <class T, int kWidth>
struct Plane {
  T at[kRowsPerWarp][Units<kWidth>::kPerLane];

  DEVICE T operator()(int r, int j) const { return at[r][kWidth > 1 ? j : 0]; }
};

#define EACH_UNIT(width) EACH(r, kRowsPerWarp) EACH(j, Units<width>::kPerLane)
#define PLANE(name, type, width, ...) \
  Plane<type, width> name;            \
  EACH_UNIT(width) name.at[r][j] = __VA_ARGS__

// For each of a warp's rows, which of an array's vectors it has.
struct Place {
  i64 vector[kRowsPerWarp];
  bool is_real[kRowsPerWarp];  // A tile past the last row repeats that, and stores nothing.
};

DEVICE int tiles_in_group(const Arguments& a) { return (a.rows - 1) / kRows + 1; }

struct Tile {
  int group, first_row;

  DEVICE Tile(const Arguments& a, int number)
      : group(number / tiles_in_group(a)), first_row(number % tiles_in_group(a) * kRows) {}

  DEVICE int set(const Arguments& a) const { return group / a.groups_per_set; }

  DEVICE Place place(const Arguments& a, i64 first, i64 row_stride) const {
    Place result;
    EACH(r, kRowsPerWarp) {
      result.is_real[r] = row_in_tile(r) < a.rows - first_row;
      result.vector[r] =
          first + (result.is_real[r] ? first_row + row_in_tile(r) : a.rows - 1) * row_stride;
    }
    return result;
  }

  DEVICE Place by_set(const Arguments& a) const { return place(a, set(a), 0); }
  DEVICE Place by_row(const Arguments& a) const { return place(a, i64{group} * a.rows, 1); }

  // `ahead` steps after this one in the order of running, or else the last.
  DEVICE Place by_step(const Arguments& a, int step, int ahead = 0) const {
    const int left = a.steps - 1 - step > ahead ? a.steps - 1 - step - ahead : 0;
    const i64 time = a.reverse ? left : a.steps - 1 - left;
    return place(a, i64{group} * a.rows * a.steps + (a.time_major ? time * a.rows : time),
                 a.time_major ? 1 : a.steps);
  }
};

// Columns from kStart of an array whose vectors have kPitch.
template <class Stored, int kArray, int kPitch, int kStart, int kWidth>
struct Columns {
  static DEVICE i64 index(const Place& place, int r, int j) {
    return place.vector[r] * kPitch + Units<kWidth>::column(j) + kStart;
  }

  static DEVICE Plane<Stored, kWidth> read(const Arguments& a, const Place& place) {
    PLANE(plane, Stored, kWidth, load<Stored>(a.arrays[kArray], index(place, r, j)));
    return plane;
  }

  static DEVICE void ask_for(const Arguments& a, const Place& place) {
    EACH_UNIT(kWidth) prefetch<Stored>(a.arrays[kArray], index(place, r, j));
  }

  template <class T>
  static DEVICE void write(const Arguments& a, const Place& place, const Plane<T, kWidth>& plane) {
    EACH_UNIT(kWidth) {
      if (place.is_real[r] && Units<kWidth>::exists(j)) {
        store(a.arrays[kArray], index(place, r, j), narrow<Stored>(plane(r, j)));
      }
    }
  }
};
