// How values reach other threads. A box is a stretch of each block's shared memory that is filled
// once in each step: by `put`, a barrier of the block, `announce` and `wait`, in that order.

struct Team {
  void* mail;
  i64 first_word;  // Of this team's mail.
  u32 turn;        // How many steps it has run, over all of its tiles.
};

// All blocks of a team run at the same time, so a wait ends unless something is broken. It gives up
// after a minute in which it was itself running. A card that was taken away for long counts as one
// slow try.
constexpr int kQuickTries = 1024;
constexpr u32 kLongestTry = 100'000, kPatience = 60'000'000;  // Microseconds.

template <class Condition>
DEVICE void wait_until(Condition is_met) {
  ONE_BY_ONE(tries, kQuickTries) if (is_met()) return;
  for (u32 waited = 0, then = microseconds(); !is_met(); rest()) {
    const u32 now = microseconds();
    waited += minimum(now - then, kLongestTry);
    then = now;
    if (waited > kPatience) give_up();
  }
}

// A box that only its own block fills.
template <int kAt>
struct OwnBox {
  static constexpr bool kIsOwn = true;
  static constexpr int kCopies = 1;

  static DEVICE int first_word(const Team&) { return kAt; }

  template <int kCount>
  static DEVICE void put(const Team&, int, int word, Words<kCount> words) {
    store_shared(kAt + word, words);
  }
};

// A box that a cluster fills. Steps take turns on two copies. That is enough, since a peer cannot
// pass the next step's wait until this block has sent to it, and so has read this step's copy.
template <int kAt, int kWords, int kBytesSent>
struct ClusterBox {
  static constexpr bool kIsOwn = false;
  static constexpr int kCopies = kTeam;  // How often words for every block must be put.

  static DEVICE int counter(u32 turn) { return kAt + turn % 2 * 2; }
  static DEVICE int first_word(const Team& team) { return kAt + 4 + team.turn % 2 * kWords; }

  static DEVICE void start() {
    if (thread_index() < 2) start_counter(counter(thread_index()));
  }

  template <int kCount>
  static DEVICE void put(const Team& team, int peer, int word, Words<kCount> words) {
    send(peer, first_word(team) + word, words, counter(team.turn));
  }

  static DEVICE void announce(const Team& team) {
    if (thread_index() == 0) expect_bytes(counter(team.turn), kBytesSent);
  }

  static DEVICE void wait(const Team& team) {
    wait_until([&] { return has_ended(counter(team.turn), team.turn / 2 % 2); });
    sync_warp();
  }
};

// A box that is filled from a letter in global memory. There is a flag for each block, and there
// are two copies of each letter, for the same reason as above. One letter serves all if kIsCommon.
template <int kAt, int kWords, bool kIsCommon, i64 kFlagsAt, i64 kLettersAt>
struct MailBox {
  static constexpr bool kIsOwn = false;
  static constexpr int kCopies = 1;

  static DEVICE int first_word(const Team&) { return kAt; }
  static DEVICE i64 flag(const Team& team, int peer) { return team.first_word + kFlagsAt + peer; }
  static DEVICE i64 letter(const Team& team, int peer) {
    return team.first_word + kLettersAt + ((kIsCommon ? 0 : 2 * peer) + team.turn % 2) * kWords;
  }

  template <int kCount>
  static DEVICE void put(const Team& team, int peer, int word, Words<kCount> words) {
    post(team.mail, letter(team, peer) + word, words);
  }

  static DEVICE void announce(const Team& team) {
    if (thread_index() == 0) raise_flag(team.mail, flag(team, rank()), team.turn + 1);
  }

  static DEVICE void wait(const Team& team) {
    static_assert(kTeam <= kThreads);
    if (thread_index() < kTeam) {
      wait_until([&] { return read_flag(team.mail, flag(team, thread_index())) != team.turn; });
    }
    sync_block();
    constexpr int kStride = 4 * kThreads, kLoads = (kWords + kStride - 1) / kStride;
    constexpr int kAtOnce = kLoads < 4 ? kLoads : 4;  // They wait together.
    ONE_BY_ONE(batch, (kLoads + kAtOnce - 1) / kAtOnce) {
      const int first = batch * kAtOnce * kStride + 4 * thread_index();
      Words<4> words[kAtOnce] = {};
      EACH(i, kAtOnce) if (first + i * kStride < kWords) {
        words[i] = collect(team.mail, letter(team, rank()) + first + i * kStride);
      }
      EACH(i, kAtOnce) if (first + i * kStride < kWords) {
        store_shared(kAt + first + i * kStride, words[i]);
      }
    }
    sync_block();
  }
};

// Zeroes the boxes, whose padding the products read.
template <int kWords>
DEVICE void clear_boxes() {
  for (int word = 4 * thread_index(); word < kWords; word += 4 * kThreads) {
    store_shared(word, Words<4>{});
  }
  sync_block();
}

// kAlike neighbouring lanes call this with the same words, and share out the peers.
template <class Box, int kAlike, int kCount>
DEVICE void put_for_all(const Team& team, int word, Words<kCount> words) {
  EACH(i, (Box::kCopies + kAlike - 1) / kAlike) {
    const int peer = i * kAlike + lane() % kAlike;
    if (peer < Box::kCopies) Box::put(team, peer, word, words);
  }
}
