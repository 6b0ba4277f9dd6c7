// Runs a program over time. Threads share out the rows, and never wait for one another.

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "../instruction_sets.h"
#include "../scratch.h"
#include "../sequences.h"
#include "../threads.h"
#include "program.h"
#include "routine.h"

namespace jax_rnn {
namespace {

constexpr int64_t kTileFloats = 3072;       // A third of the first cache.
constexpr int64_t kCohortFloats = 1 << 20;  // Bounds the memory for very wide cells.
constexpr int64_t kCacheFloats = 1 << 17;   // What stays in a core's second cache.
// Waking a thread costs about as much as so many multiplications and additions.
constexpr double kWakeWork = 4e5;
constexpr double kElementWork = 6;  // One element of any other instruction, in the same unit.
constexpr double kColumnWork = 24;  // One that is moved alone, by its index.
constexpr int64_t kRowsSharingIndices = 4;  // As in vector/indexing.h.

// A slot's rows leave room to write a whole vector from any column.
int64_t StrideOf(const Slot& slot) { return SpreadStride(slot.width + (slot.width % 16 ? 15 : 0)); }

// How the work is cut up.
struct Shape {
  int64_t parts, workers;  // Each group's rows are dealt into parts.
  int64_t rows[kPacked];   // In a slot of each kind.

  Shape(const Program& program, const Job& job, const Sequences& sequences,
        const Threads& threads) {
    double row_work = 0;
    int64_t least_tile = 1;
    for (int64_t at = program.starts[kBefore]; at < program.starts[kEnd]; ++at) {
      const Instruction& in = program.code[at];
      if (in.op >= kTake && in.op <= kSumByIndex && in.extra == 1 && in.width >= 16) {
        row_work += in.width * kColumnWork;
        least_tile = kRowsSharingIndices;
      }
      row_work += in.width * (IsOnMatrices(in.op) ? in.extra * in.parts() : kElementWork);
    }
    const bool has_outer = std::any_of(program.code.begin(), program.code.end(),
                                       [](const Instruction& in) { return IsOuter(in.op); });
    int64_t floats[kPacked + 1] = {};
    for (const Slot& slot : program.slots) {
      floats[slot.kind] += int64_t{slot.width} * (slot.kind == kPacked ? slot.depth : 1);
    }

    const double shares =
        threads.forced_slices ? threads.count : row_work * sequences.total() / kWakeWork;
    const int64_t wanted = std::clamp<double>(shares, 1, threads.count);
    parts = std::min(job.rows, CeilDivide(wanted, job.groups));
    workers = std::min(wanted, parts * job.groups);

    auto within = [](int64_t floats, int64_t each) {
      return std::max<int64_t>(1, floats / (each + 1));
    };
    const int64_t part_rows = CeilDivide(job.rows, parts);
    const int64_t most = std::min<int64_t>(Cohort::kMostRows,
                                           within(kCohortFloats, floats[kCohort] + floats[kBlock]));
    rows[kOneRow] = 1;
    rows[kCohort] = CeilDivide(part_rows, CeilDivide(part_rows, most));
    // Weights that fit the cache want a short block, which leaves them there. Larger ones are
    // streamed anew for each block, and a weight's gradient is read and written for each.
    const bool fit = floats[kPacked] <= kCacheFloats;
    const int64_t block = has_outer ? (fit ? 96 : 256) : (fit ? 48 : 192);
    rows[kBlock] = std::min(
        {block, within(kCohortFloats, floats[kBlock]), rows[kCohort] * sequences.longest()});
    rows[kBlock] = std::max(rows[kBlock], rows[kCohort]);
    rows[kTile] = std::min(rows[kBlock], std::max(least_tile, within(kTileFloats, floats[kTile])));
  }
};

// One thread's memory, and the program bound to it.
class Machine {
 public:
  Machine(const Program& program, const Job& job, const Shape& shape)
      : program_(program),
        job_(job),
        shape_(shape),
        kernels_(CurrentInstructionSet()),
        products_(kernels_.products(job.format)),
        slots_(program.slots.size()),
        routines_(program.code.size()) {}

  void LayOut(Scratch& scratch) {
    for (size_t index = 0; index < slots_.size(); ++index) {
      const Slot& slot = program_.slots[index];
      const int64_t rows = slot.kind == kPacked ? slot.depth + 1 : shape_.rows[slot.kind];
      slots_[index] = scratch.Take(rows * StrideOf(slot) + 16);
    }
    int64_t factors = 0, spare = 0;
    for (const Instruction& in : program_.code) {
      const int64_t rows = std::max(shape_.rows[kBlock], in.parts()), depth = in.extra;
      const Format format = ReadsPanels(in.op) ? FormatOfPanels(in.op) : job_.format;
      if (IsProduct(in.op) || ReadsPanels(in.op)) {
        spare = std::max(spare, SpareFloats(format, rows, depth));
      } else if (IsOuter(in.op)) {
        spare = std::max(spare, SpareFloats(format, depth, rows));
        factors = std::max(factors, rows * SpreadStride(in.width));
      }
    }
    factors_ = scratch.Take(factors);
    spare_ = scratch.Take(spare);
    for (int64_t*& own : positions_) own = scratch.Take<int64_t>(shape_.rows[kBlock]);
  }

  // `totals` says where this part adds up each result that is a total.
  void RunPart(const Sequences& sequences, int64_t group, int64_t part, float* const* totals) {
    for (size_t index = 0; index < job_.results.size(); ++index) {
      if (totals[index]) std::fill_n(totals[index], job_.results[index].width, 0.0f);
    }
    const int64_t set = group / (job_.groups / job_.weight_sets);
    Bind(set, totals);
    if (set != set_) {
      positions_[kBySet][0] = 0;
      RunSection(kSetup, 0, 1);
      set_ = set;
    }
    ForEachCohort(job_, sequences, {group, part, shape_.parts, shape_.rows[kCohort], 0},
                  [&](const Cohort& cohort) { RunCohort(cohort); });
  }

 private:
  Address AddressOf(const Operand& operand) const {
    if (operand.slot < 0) return {};
    const Slot& slot = program_.slots[operand.slot];
    const int64_t stride = slot.kind == kOneRow ? 0 : StrideOf(slot);
    return {slots_[operand.slot] + operand.column, stride, slot.kind, operand.repeated != 0};
  }

  void Bind(int64_t set, float* const* totals) {
    for (size_t at = 0; at < routines_.size(); ++at) {
      const Instruction& in = program_.code[at];
      Routine& routine = routines_[at] = {};
      routine.width = in.width;
      routine.extra = in.extra;
      routine.offset = in.offset;
      std::memcpy(&routine.scale, &in.offset, sizeof(float));
      routine.to = AddressOf(in.to);
      bool repeats = false;
      for (int i = 0; i < 3; ++i) repeats |= (routine.from[i] = AddressOf(in.from[i])).repeated;
      if (!IsOnMatrices(in.op)) routine.run = kernels_.routine(in.op, in.extra, in.offset, repeats);
      if (in.to.slot >= 0) {
        const Slot& slot = program_.slots[in.to.slot];
        routine.may_overrun = in.to.column + in.width == slot.width &&
                              in.to.column + CeilDivide(in.width, 16) * 16 <= StrideOf(slot);
      }
      if (in.op == kPermute) routine.table = program_.tables.data() + in.offset;
      if (in.op == kAddUp || IsOuter(in.op) || in.op == kSumByIndex) {
        routine.array = totals[in.array] + (in.op == kOuterOfParts ? 0 : in.offset);
        routine.array_stride = job_.results[in.array].width;
      }
      if (in.op == kLoad || in.op == kStore || in.op == kPack || in.op == kPackTransposed ||
          in.op == kLookup || ReadsPanels(in.op)) {
        const Array& array = (in.op == kStore ? job_.results : job_.arguments)[in.array];
        routine.array = array.data + in.offset + (array.kind == kBySet ? set * array.width : 0);
        routine.array_stride = array.width;
        routine.positions = positions_[array.kind];
        const int64_t turn = job_.reverse != job_.descending ? -1 : 1;
        const int64_t step = array.kind == kByStep && job_.time_major ? job_.rows : 1;
        routine.ahead = array.kind >= kByStep ? turn * step * array.width : 0;
      }
    }
  }

  void RunCohort(const Cohort& cohort) {
    for (const Array& array : job_.results) {
      if (array.kind == kByStep) cohort.ZeroSkipped(array.data, array.width, 0, array.width);
    }
    auto run_on_all_rows = [&](Section section) {
      for (int r = 0; r < cohort.size(); ++r) positions_[kByRow][r] = cohort.row(r);
      RunSection(section, 0, cohort.size());
    };
    auto step = [&](int64_t n) { return job_.descending ? cohort.steps() - 1 - n : n; };
    run_on_all_rows(kBegin);
    for (int64_t n = 0; n < cohort.steps();) {
      int64_t end = n, rows = 0;
      for (; end < cohort.steps(); ++end) {
        const int active = cohort.Active(step(end));
        if (rows + active > shape_.rows[kBlock]) break;
        for (int r = 0; r < active; ++r, ++rows) {
          const int64_t time = cohort.Time(r, step(end));
          positions_[kByRow][rows] = cohort.row(r);
          positions_[kByStep][rows] = cohort.Position(r, time);
          positions_[kSaved][rows] = cohort.SavedPosition(r, time);
        }
      }
      RunSection(kBefore, 0, rows);
      for (int64_t offset = 0; n < end; ++n) {
        const int active = cohort.Active(step(n));
        RunSection(kStep, offset, active, n % 2 == 1);
        offset += active;
      }
      RunSection(kAfter, 0, rows);
    }
    run_on_all_rows(kEnd);
  }

  // `offset` is the first row's place in the block.
  void RunSection(Section section, int64_t offset, int64_t rows, bool descending = false) {
    const Routine* const end = routines_.data() + program_.starts[section + 1];
    for (const Routine* first = routines_.data() + program_.starts[section]; first != end;) {
      if (!first->run) {
        RunProduct(*first, program_.code[first - routines_.data()], offset, rows, descending);
        ++first;
        continue;
      }
      const Routine* next = first;
      for (int64_t row = 0; row < rows; row += shape_.rows[kTile]) {
        const Window window = {std::min(shape_.rows[kTile], rows - row), {0, 0, row, offset + row}};
        for (next = first; next != end && next->run; ++next) next->run(*next, window);
      }
      first = next;
    }
  }

  void RunProduct(const Routine& in, const Instruction& instruction, int64_t offset, int64_t rows,
                  bool descending) {
    const int op = instruction.op;
    const int64_t width = in.width, depth = in.extra, parts = instruction.parts();
    if (op == kPack || op == kPackTransposed) {
      return products_.pack(in.array, op == kPackTransposed, depth, width, in.to.data);
    }
    // One call covers a part of all rows, or all parts of a row if those are more.
    const bool by_row = parts > rows;
    const int64_t calls = by_row ? rows : parts, vectors = by_row ? parts : rows;
    const auto& [a, b, c] = in.from;
    for (int64_t call = 0; call < calls; ++call) {
      auto at = [&](const Address& x, int64_t part_width) -> float* {
        if (!x.data) return nullptr;
        const int64_t row = (x.kind == kBlock ? offset : 0) + (by_row ? call : 0);
        return x.data + row * x.stride + (by_row ? 0 : call * part_width);
      };
      auto stride = [&](const Address& x, int64_t part_width) {
        return by_row ? part_width : x.stride;
      };
      if (IsOuter(op)) {
        for (int64_t v = 0; v < vectors; ++v)
          products_.pack_row(at(b, width) + v * stride(b, width), v, vectors, width, factors_);
        products_.multiply({depth, width, vectors, at(a, depth), 1, stride(a, depth), factors_, 0,
                            in.array, width, in.array, width, spare_});
        continue;
      }
      Product product = {vectors,
                         width,
                         depth,
                         at(a, depth),
                         stride(a, depth),
                         1,
                         b.data,
                         0,
                         at(c, width),
                         stride(c, width),
                         at(in.to, width),
                         stride(in.to, width),
                         spare_,
                         descending};
      ReadsPanels(op) ? MultiplyByPanels(in, FormatOfPanels(op), product)
                      : products_.multiply(product);
    }
  }

  void MultiplyByPanels(const Routine& in, Format format, Product product) const {
    const float* const scales = in.from[1].data;
    const ColumnRun all = {0, in.width, 0};
    const Panels panels = {scales, &all, 1, scales ? scales + InWhole(kPanel, in.width) : nullptr};
    product.b = in.array;
    product.panels = &panels;
    kernels_.products(format).multiply(product);
  }

  const Program& program_;
  const Job& job_;
  const Shape& shape_;
  const InstructionSet& kernels_;
  const Products& products_;
  std::vector<float*> slots_;
  std::vector<Routine> routines_;
  float* factors_ = nullptr;  // An outer product's right side, packed.
  float* spare_ = nullptr;
  int64_t* positions_[kArrayKindCount] = {};
  int64_t set_ = -1;  // Whose weights the setup has read.
};

}  // namespace

void Interpret(const Program& program, const Job& job, const Threads& threads) {
  Check(program, job);
  for (const Instruction& in : program.code) {
    const bool too_deep = IsProduct(in.op) && in.extra > kMostInt8Depth;
    if (job.format == Format::kInt8 && (IsOuter(in.op) || too_deep)) {
      throw std::invalid_argument("the program has a product that int8 cannot do");
    }
  }
  const Sequences sequences(job);
  const Shape shape(program, job, sequences, threads);
  std::vector<Machine> machines(shape.workers, Machine(program, job, shape));

  // A group's first part adds into the result itself. The others follow it in a fixed order.
  const int64_t streams = job.groups * shape.parts, count = job.results.size();
  std::vector<float*> totals(streams * count);
  const Scratch memory([&](Scratch& scratch) {
    for (Machine& machine : machines) machine.LayOut(scratch);
    for (int64_t index = 0; index < streams * count; ++index) {
      const int64_t stream = index / count;
      const Array& array = job.results[index % count];
      if (array.kind != kBySet) continue;
      float* const result = array.data + stream / shape.parts * array.width;
      totals[index] = stream % shape.parts == 0 ? result : scratch.Take(array.width);
    }
  });
  for (const Array& array : job.results) {
    const int64_t rows = array.kind >= kByStep ? job.rows * job.steps : 1;
    PreferHugePages(array.data, job.groups * rows * array.width * sizeof(float));
  }
  RunTasks(threads, shape.workers, streams, [&](int64_t stream, int worker) {
    machines[worker].RunPart(sequences, stream / shape.parts, stream % shape.parts,
                             totals.data() + stream * count);
  });
  if (shape.parts == 1) return;

  int64_t floats = 0;
  for (const Array& array : job.results) floats += array.kind == kBySet ? array.width : 0;
  const int64_t shares = std::min(shape.workers, CeilDivide(floats * streams, kCacheFloats));
  const VectorKernels& kernels = CurrentInstructionSet();
  RunTasks(threads, std::max<int64_t>(shares, 1), shares, [&](int64_t share, int) {
    for (int64_t index = 0; index < streams * count; ++index) {
      const int64_t part = index / count % shape.parts, width = job.results[index % count].width;
      if (part == 0 || !totals[index]) continue;
      const int64_t first = width * share / shares, size = width * (share + 1) / shares - first;
      kernels.add_rows(totals[index] + first, 1, 0, size, totals[index - part * count] + first);
    }
  });
}

}  // namespace jax_rnn
