// One team of blocks on a CPU. Each thread is a fiber, and they take turns in a random order.
//
// It is harsher than a GPU. Two threads that touch one word of shared memory with no barrier
// between them are a fault. So are a read of a word that was never written or is still on its way,
// and any access outside its array. Mail is seen as late as the rules allow.
#pragma once

#include <csetjmp>
#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "../../../ffi/cuda/kernel/arguments.h"

namespace simulator {

using u32 = uint32_t;

struct Gate {
  int waiting = 0;
  int64_t openings = 0;
};

struct Warp {
  Gate gate;
  u32 shown[2][32][6];
};

struct Word {
  enum State : uint8_t { kUnwritten, kStored, kOnItsWay, kDelivered };
  u32 value = 0;
  State state = kUnwritten;
  int16_t writer = 0, reader = 0;         // The reader is -1 if there were several.
  int64_t written_in = -1, read_in = -1;  // The barriers that the block had passed by then.
  int counter = 0;                        // If it was delivered: what counted it, in which phase.
  int64_t phase = 0;
};

struct Counter {
  int arrivals_due = 1;
  int64_t bytes_due = 0, phase = 0;
};

struct Post {
  u32* to;
  u32 value;
  int thread;
  int64_t barriers;
};

struct Block {
  int index = 0;
  Gate gate;
  Warp warps[kThreads / 32];
  std::vector<Word> memory;
  std::map<int, Counter> counters;
  std::vector<Post> posts;  // That no other block sees yet.
  int running = kThreads;
};

struct Thread {
  std::jmp_buf resume;
  Block* block;
  int index, turn;
  bool is_done;
  const Gate* gate;  // That it waits at.
  int64_t openings;
  std::map<int, int64_t> phases_seen;
};

struct Buffer {
  const char* data;
  int64_t bytes;
  bool is_result;
};

// What tests may set.
struct Controls {
  int64_t microseconds_a_sweep;  // In which every thread only waited.
  int64_t late_sweeps;           // For so many, the first block stands still now and then.
};

struct Machine {
  std::vector<Block> blocks;
  std::vector<Buffer> buffers;
  std::vector<std::function<void()>> messages;
  Gate cluster_gate;
  bool is_cluster = false, is_cooperative = false, has_moved = false;
  int grid = 0;
  uint64_t microseconds = 0;
  Thread* me = nullptr;
  std::string fault;
};

extern Machine machine;

[[noreturn]] void Fail(const std::string& fault);
void Yield();
void Pass(Gate& gate, int count);

// Runs `machine.blocks` to their end, or until there is a fault.
void Run(const std::function<void()>& kernel, const Controls& controls, std::mt19937& random);

}  // namespace simulator
