// What the handler gives a generated kernel.

constexpr int kThreads = 256;     // In a block.
constexpr int kMostArrays = 120;  // As in jax_rnn/_backends/cuda/arrays.py.

// How the blocks of a team reach each other.
enum Link {
  kAlone,    // They need not.
  kCluster,  // They write to each other's shared memory.
  kMail,     // They go through global memory, under a cooperative launch.
};

struct Arguments {
  int groups, rows, steps;  // The rows are one group's.
  int groups_per_set;       // Of weights.
  int time_major, reverse;
  void* arrays[kMostArrays];  // Operands, then results. The last is the mail.
};
