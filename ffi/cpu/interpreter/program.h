// A compiled cell, as jax_rnn/_backends/cpu/program.py writes it, and the arrays that it works on.
//
// Values live in slots. Each row of the batch has a vector in a slot, and an instruction does the
// same to every row. An integer lies in a float's place, as 32 bits.

#ifndef JAX_RNN_CPU_INTERPRETER_PROGRAM_H_
#define JAX_RNN_CPU_INTERPRETER_PROGRAM_H_

#include <cstdint>
#include <vector>

#include "../formats/products.h"
#include "../timeline.h"
#include "operations.h"

namespace jax_rnn {

struct Threads;

// For how many rows a slot has room.
enum SlotKind : int32_t {
  kOneRow,  // All rows share it.
  kTile,    // The few that go through a run of instructions together. A product ends a run.
  kCohort,  // All that go through a step together. It lasts from step to step.
  kBlock,   // A cohort's rows at each step of a block of steps.
  kPacked,  // A matrix of `depth` rows.
};

struct Slot {
  int32_t kind, width, depth;
};

struct Operand {
  int32_t slot;  // -1 if it is absent.
  int32_t column;
  int32_t repeated;  // Whether that one column stands for all.
};

struct Instruction {
  int32_t op, width, extra, offset, array;  // See Op.
  Operand to, from[3];

  // Of a row, for an instruction on matrices.
  int64_t parts() const { return op == kProductOfParts || op == kOuterOfParts ? offset : 1; }
};

// The code runs in this order: setup, once; for each cohort, begin, its blocks and end; and for
// each block, before, each of its steps, and after.
enum Section { kSetup, kBegin, kBefore, kStep, kAfter, kEnd, kSectionCount };

struct Program {
  std::vector<Slot> slots;
  std::vector<Instruction> code;
  std::vector<int32_t> tables;
  int64_t starts[kSectionCount + 1];  // Where each section begins in `code`.

  // Each argument is a flat array of 32-bit integers. `sections` has their lengths in instructions.
  // Throws std::invalid_argument.
  Program(const std::vector<int32_t>& slots, const std::vector<int32_t>& code,
          const std::vector<int32_t>& sections, std::vector<int32_t> tables);
};

constexpr Format FormatOfPanels(int op) { return static_cast<Format>(op - kFloat32Panels); }

enum ArrayKind {
  kBySet,   // [sets][width]: an argument for each set of weights, or a total for each group.
  kByRow,   // [groups][rows][width]
  kByStep,  // See Timeline. A result is zero at skipped steps.
  kSaved,   // [groups][rows][steps][width], and unwritten at skipped steps.
  kArrayKindCount
};

struct Array {
  float* data;
  ArrayKind kind;
  int64_t width;
};

struct Job : Timeline {
  int64_t weight_sets = 1;  // Divides groups; consecutive groups share a set.
  bool descending = false;  // Whether it goes through the steps last to first, as a gradient does.
  Format format = Format::kFloat32;  // Of all products with weights, and of their gradients.
  std::vector<Array> arguments, results;
};

// Throws std::invalid_argument unless every read and write stays inside its slot or array.
void Check(const Program& program, const Job& job);

// Checks first. Throws that, or std::bad_alloc, before any thread starts.
void Interpret(const Program& program, const Job& job, const Threads& threads);

// In the order of their numbers, with spaces between.
const char* OperationNames();

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_INTERPRETER_PROGRAM_H_
