// Runs one call of the interpreter without XLA, for the sanitizers and the emulator.
//
// It reads the call from standard input, as test_native_programs.py writes it, and writes the
// results for each instruction set among its arguments and each split. Then it changes words of the
// program at random, and runs whatever the checks let through, where a sanitizer sees any overrun.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "instruction_sets.h"
#include "interpreter/program.h"
#include "threads.h"

namespace {

using namespace jax_rnn;

constexpr int kMutations = 300;

// An array is its length and then its values.
template <class T>
std::vector<T> Read() {
  int64_t length;
  if (std::fread(&length, sizeof length, 1, stdin) != 1) std::abort();
  std::vector<T> values(length);
  if (length && std::fread(values.data(), sizeof(T), length, stdin) != values.size()) std::abort();
  return values;
}

void RunMutations(const std::vector<int32_t> (&sound)[4], const Job& job) {
  std::mt19937 random(0);
  int refused = 0;
  for (int round = 0; round < kMutations; ++round) {
    std::vector<int32_t> words[4] = {sound[0], sound[1], sound[2], sound[3]};
    std::vector<int32_t>& part = words[round % 2 ? 1 : random() % 4];
    int32_t& word = part[random() % part.size()];
    const int32_t others[] = {word + 1, word - 1, word + 16, 0, -1, INT32_MAX, INT32_MIN, 80};
    word = others[random() % std::size(others)];
    try {
      Interpret(Program(words[0], words[1], words[2], words[3]), job, {});
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  std::fprintf(stderr, "refused %d of %d\n", refused, kMutations);
}

}  // namespace

int main(int count, char** names) {
  const std::vector<int64_t> sizes = Read<int64_t>();
  const std::vector<int32_t> words[4] = {Read<int32_t>(), Read<int32_t>(), Read<int32_t>(),
                                         Read<int32_t>()};
  const std::vector<char> mask = Read<char>();
  Job job;
  job.groups = job.weight_sets = sizes[0];
  job.rows = sizes[1];
  job.steps = sizes[2];
  job.reverse = sizes[3];
  job.time_major = sizes[4];
  job.descending = sizes[5];
  job.mask = mask.empty() ? nullptr : reinterpret_cast<const bool*>(mask.data());
  std::deque<std::vector<float>> arguments, results;
  auto read_arrays = [](int64_t count, auto& buffers, std::vector<Array>& arrays) {
    while (count-- > 0) {
      const std::vector<int64_t> type = Read<int64_t>();
      float* const data = buffers.emplace_back(Read<float>()).data();
      arrays.push_back({data, static_cast<ArrayKind>(type[0]), type[1]});
    }
  };
  read_arrays(sizes[6], arguments, job.arguments);
  read_arrays(sizes[7], results, job.results);

  const Program program(words[0], words[1], words[2], words[3]);
  std::vector<std::thread> helpers;
  auto start = [&](std::function<void()> task) { helpers.emplace_back(std::move(task)); };
  auto drop = [](std::function<void()>) {};  // A pool so busy that no helper ever comes.
  const Threads splits[] = {{1, 0, start}, {3, 1, start}, {4, 1, drop}};
  for (int index = 1; index < count; ++index) {
    if (!SelectInstructionSet(names[index])) std::abort();
    for (const Threads& threads : splits) {
      for (auto& result : results) std::fill(result.begin(), result.end(), NAN);
      Interpret(program, job, threads);
      for (; !helpers.empty(); helpers.pop_back()) helpers.back().join();
      for (const auto& result : results) std::fwrite(result.data(), 4, result.size(), stdout);
    }
  }
  RunMutations(words, job);
}
