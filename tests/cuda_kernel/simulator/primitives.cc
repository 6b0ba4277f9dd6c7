// What device.h declares, apart from arithmetic: barriers, memory, mail and clusters.
#include <algorithm>

#include "machine.h"

using namespace simulator;

namespace {

Thread& Me() { return *machine.me; }

Word* WordsOf(Block& block, int word, int count) {
  if (word < 0 || word + count > static_cast<int>(block.memory.size())) {
    Fail("goes outside shared memory");
  }
  if (word % count) Fail("touches shared memory at a misaligned place");
  return &block.memory[word];
}

Counter& CounterOf(Block& block, int word) {
  if (!machine.is_cluster) Fail("uses a counter outside a cluster");
  if (!block.counters.count(word)) Fail("uses a counter that has not been started");
  return block.counters[word];
}

void EndPhaseIfDue(Counter& counter) {
  if (counter.arrivals_due == 0 && counter.bytes_due == 0) counter = {1, 0, counter.phase + 1};
}

}  // namespace

extern "C" {

int thread_index() { return Me().index; }
int block_index() { return Me().block->index; }
int block_count() { return machine.grid; }
void sync_warp() { Pass(Me().block->warps[Me().index / 32].gate, 32); }
void sync_block() { Pass(Me().block->gate, kThreads); }
u32 microseconds() { return machine.microseconds; }
void rest() {}
void give_up() { Fail("gave up waiting"); }

void* simulated_element(const void* array, int64_t index, int size, bool is_written) {
  for (const Buffer& buffer : machine.buffers) {
    if (buffer.data != array || buffer.bytes == 0) continue;
    if (index < 0 || (index + 1) * size > buffer.bytes) Fail("goes outside an array");
    if (is_written && !buffer.is_result) Fail("writes to an operand");
    return const_cast<char*>(buffer.data) + index * size;
  }
  Fail("uses an array that it was not given");
}

void simulated_load_shared(int first, u32* values, int count) {
  Word* words = WordsOf(*Me().block, first, count);
  const int64_t now = Me().block->gate.openings;
  for (int i = 0; i < count; ++i) {
    Word& word = words[i];
    if (word.state == Word::kUnwritten) Fail("reads shared memory that was never written");
    if (word.state == Word::kOnItsWay ||
        (word.state == Word::kDelivered && Me().phases_seen[word.counter] <= word.phase)) {
      Fail("reads a word from a peer that it has not waited for");
    }
    if (word.state == Word::kStored && word.written_in == now && word.writer != Me().index) {
      Fail("races with a write to shared memory");
    }
    word.reader = word.read_in == now && word.reader != Me().index ? -1 : Me().index;
    word.read_in = now;
    values[i] = word.value;
  }
}

void simulated_store_shared(int first, const u32* values, int count) {
  Word* words = WordsOf(*Me().block, first, count);
  const int64_t now = Me().block->gate.openings;
  for (int i = 0; i < count; ++i) {
    Word& word = words[i];
    if ((word.read_in == now && word.reader != Me().index) ||
        (word.written_in == now && word.writer != Me().index) || word.state == Word::kOnItsWay) {
      Fail("races with another use of shared memory");
    }
    word.value = values[i], word.state = Word::kStored;
    word.writer = Me().index, word.written_in = now;
  }
}

void simulated_post(void* mail, int64_t first, const u32* values, int count) {
  if (first % count) Fail("posts to a misaligned place");
  for (int i = 0; i < count; ++i) {
    u32* to = static_cast<u32*>(simulated_element(mail, first + i, 4, true));
    Me().block->posts.push_back({to, values[i], Me().index, Me().block->gate.openings});
  }
}

// It releases this thread's posts, and those that others made before a barrier.
void raise_flag(void* mail, int64_t word, u32 value) {
  auto& posts = Me().block->posts;
  const auto release = [](const Post& post) {
    if (post.thread != Me().index && post.barriers == Me().block->gate.openings) return false;
    *post.to = post.value;
    return true;
  };
  posts.erase(std::remove_if(posts.begin(), posts.end(), release), posts.end());
  *static_cast<u32*>(simulated_element(mail, word, 4, true)) = value;
  machine.has_moved = true;
}

u32 read_flag(const void* mail, int64_t word) {
  if (!machine.is_cooperative) Fail("waits for a block that may not be running");
  Yield();
  return *static_cast<u32*>(simulated_element(mail, word, 4, false));
}

void sync_cluster() {
  if (!machine.is_cluster) Fail("waits for a cluster that there is not");
  Pass(machine.cluster_gate, machine.blocks.size() * kThreads);
}

void start_counter(int counter) {
  WordsOf(*Me().block, counter, 2);
  Me().block->counters[counter] = {};
}

void expect_bytes(int word, int bytes) {
  Counter& counter = CounterOf(*Me().block, word);
  if (--counter.arrivals_due < 0) Fail("arrives twice in one phase");
  counter.bytes_due += bytes;
  EndPhaseIfDue(counter);
}

bool has_ended(int word, int parity) {
  const Counter& counter = CounterOf(*Me().block, word);
  if (counter.phase % 2 == parity) Yield();
  if (counter.phase % 2 == parity) return false;
  Me().phases_seen[word] = counter.phase;
  return true;
}

void simulated_send(int peer, int first, const u32* values, int count, int counter_word) {
  if (peer < 0 || peer >= static_cast<int>(machine.blocks.size())) Fail("sends to no block");
  Block& block = machine.blocks[peer];
  Counter& counter = CounterOf(block, counter_word);
  Word* words = WordsOf(block, first, count);
  if (block.running < kThreads) Fail("sends to a block that is leaving");
  for (int i = 0; i < count; ++i) {
    if (words[i].state == Word::kOnItsWay) Fail("races with another message");
    words[i].value = values[i], words[i].state = Word::kOnItsWay;
  }
  machine.messages.push_back([words, count, &counter, counter_word] {
    for (int i = 0; i < count; ++i) {
      words[i].state = Word::kDelivered;
      words[i].counter = counter_word, words[i].phase = counter.phase;
    }
    counter.bytes_due -= 4 * count;
    EndPhaseIfDue(counter);
  });
}

}  // extern "C"
