// Takes turns among the threads. `_longjmp` switches stacks here without a system call.
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <numeric>

namespace simulator {

Machine machine;

namespace {

constexpr size_t kStackBytes = 1 << 17;

std::deque<Thread> threads;  // They are kept from launch to launch.
std::jmp_buf scheduler;
const std::function<void()>* current_kernel;

void Resume(Thread& thread) {
  machine.me = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.resume, 1);
}

[[noreturn]] void RunKernels() {
  for (;;) {
    Yield();
    (*current_kernel)();
    machine.me->is_done = machine.has_moved = true;
    --machine.me->block->running;
  }
}

std::vector<std::unique_ptr<char[]>> stacks;

void AddThread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks.emplace_back(new char[kStackBytes]).get(), 0, kStackBytes};
  makecontext(&context, RunKernels, 0);
  machine.me = &threads.emplace_back();
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp until it needs others. Returns whether any of its threads could run.
bool RunWarp(size_t first, int lane_order) {
  bool has_run = false;
  for (int64_t before = -1; machine.fault.empty();) {
    const Gate& gate = threads[first].block->warps[first % kThreads / 32].gate;
    if (gate.openings == before) break;
    before = gate.openings;
    for (int lane = 0; lane < 32 && machine.fault.empty(); ++lane) {
      Thread& thread = threads[first + (lane ^ lane_order)];
      if (thread.is_done || (thread.gate && thread.gate->openings == thread.openings)) continue;
      thread.gate = nullptr;
      has_run = true;
      Resume(thread);
    }
  }
  return has_run;
}

void DeliverSome(std::mt19937& random) {
  auto& messages = machine.messages;
  std::shuffle(messages.begin(), messages.end(), random);
  for (size_t keep = random() % 2 ? messages.size() / 2 : 0; messages.size() > keep;) {
    messages.back()();
    messages.pop_back();
    machine.has_moved = true;
  }
}

std::vector<size_t> Shuffled(size_t count, std::mt19937& random) {
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

// A block gets as far ahead of the others as it can, more often than not.
bool RunBlock(size_t block, std::mt19937& random) {
  bool has_run = false, has_moved = machine.has_moved;
  do {
    machine.has_moved = false;
    for (size_t warp : Shuffled(kThreads / 32, random)) {
      has_run |= RunWarp(block * kThreads + 32 * warp, random() % 32);
    }
    DeliverSome(random);
    has_moved |= machine.has_moved;
  } while (machine.has_moved && machine.fault.empty() && random() % 8);
  machine.has_moved = has_moved;
  return has_run;
}

}  // namespace

void Yield() {
  if (!_setjmp(machine.me->resume)) _longjmp(scheduler, 1);
}

void Fail(const std::string& fault) {
  machine.fault = "thread " + std::to_string(machine.me->index) + " of block " +
                  std::to_string(machine.me->block->index) + " " + fault;
  _longjmp(scheduler, 1);
}

void Pass(Gate& gate, int count) {
  machine.has_moved = true;
  if (++gate.waiting == count) {
    gate.waiting = 0;
    ++gate.openings;
    return;
  }
  machine.me->gate = &gate;
  machine.me->openings = gate.openings;
  Yield();
}

void Run(const std::function<void()>& kernel, const Controls& controls, std::mt19937& random) {
  auto& blocks = machine.blocks;
  current_kernel = &kernel;
  while (threads.size() < blocks.size() * kThreads) AddThread();
  for (size_t i = 0; i < blocks.size() * kThreads; ++i) {
    Thread& thread = threads[i];
    thread.block = &blocks[i / kThreads];
    thread.index = i % kThreads;
    thread.turn = thread.is_done = false;
    thread.gate = nullptr;
    thread.phases_seen.clear();
  }
  const auto is_running = [](const Block& block) { return block.running > 0; };
  const int64_t late = controls.late_sweeps;
  for (int64_t sweep = 0; std::any_of(blocks.begin(), blocks.end(), is_running); ++sweep) {
    const bool first_is_late = late && sweep % (late + 4) >= 4;
    bool has_run = machine.has_moved = false;
    for (size_t block : Shuffled(blocks.size(), random)) {
      if (block > 0 || !first_is_late) has_run |= RunBlock(block, random);
    }
    if (!has_run && !first_is_late) machine.fault += "threads wait at a barrier for good";
    if (!machine.fault.empty()) {  // They are in the middle of the kernel.
      threads.clear();
      stacks.clear();
      return;
    }
    if (!machine.has_moved) machine.microseconds += controls.microseconds_a_sweep;
  }
}

}  // namespace simulator
