// Runs both passes of `matrix_scan` without XLA, for the sanitizers and the emulator.
//
// It reads one call from standard input, as test_native_matrices.py writes it, and writes the
// results and the gradients for each instruction set among its arguments, on 1 and on 3 threads.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "instruction_sets.h"
#include "matrix/job.h"
#include "threads.h"

namespace {

using namespace jax_rnn;
using Floats = std::vector<float>;

// An array is its length and then its values.
template <class T>
std::vector<T> Read() {
  int64_t length;
  if (std::fread(&length, sizeof length, 1, stdin) != 1) std::abort();
  std::vector<T> values(length);
  if (length && std::fread(values.data(), sizeof(T), length, stdin) != values.size()) std::abort();
  return values;
}

const bool* AsFlags(const std::vector<char>& bytes) {
  return bytes.empty() ? nullptr : reinterpret_cast<const bool*>(bytes.data());
}

}  // namespace

int main(int count, char** names) {
  const std::vector<int64_t> n = Read<int64_t>();
  const std::vector<char> mask = Read<char>(), restarts = Read<char>();
  Floats in[8];  // The operands, and the cotangents.
  for (Floats& array : in) array = Read<float>();
  MatrixJob job = {n[0], n[1],           n[2],  n[3],      n[4],          n[5],
                   n[6], !in[4].empty(), false, n[7] != 0, AsFlags(mask), AsFlags(restarts),
                   {}};
  job.operands = {in[0].data(), in[1].data(), in[2].data(),
                  in[3].data(), in[4].data(), in[5].data()};

  for (int name = 1; name < count; ++name) {
    if (!SelectInstructionSet(names[name])) return 1;
    for (const int workers : {1, 3}) {
      std::deque<std::thread> pool;
      const Threads threads = {workers, 1, [&](auto task) { pool.emplace_back(task); }};
      Floats out[8];  // The gradients, and the results. What stays NaN was never written.
      for (int i = 0; i < 8; ++i) out[i].assign(in[i].size(), NAN);
      MatrixForward(job, {out[6].data(), out[7].data()}, threads);
      const MatrixArrays<float> gradients = {out[0].data(), out[1].data(), out[2].data(),
                                             out[3].data(), out[4].data(), out[5].data()};
      MatrixBackward(job, {in[6].data(), in[7].data()}, {gradients, job.key_heads}, threads);
      for (std::thread& thread : pool) thread.join();
      for (const Floats& array : out) {
        if (!array.empty()) std::fwrite(array.data(), sizeof(float), array.size(), stdout);
      }
    }
  }
}
