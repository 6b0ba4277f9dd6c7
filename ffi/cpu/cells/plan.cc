#include "plan.h"

namespace jax_rnn {
namespace {

// A rough picture of a recent core, in nanoseconds. It only has to rank the ways to split.
constexpr double kVectorProduct = 0.15;            // One vector's multiply-add.
constexpr double kVectorGate = 2;                  // One vector's activation, loads and stores.
constexpr double kNearByte = 0.006;                // Reading from the core's own cache...
constexpr double kFarByte = 0.016;                 // ...and from the shared one.
constexpr double kOwnCacheBytes = 768 << 10;       // What the weights may take of the former.
constexpr double kPackByte = 0.04;                 // Packing weights, or adding up gradients.
constexpr double kExchangeByte = 0.12;             // Reading what another core has just written.
constexpr double kMeeting = 250, kEachGuest = 30;  // A team's meeting after a step.
constexpr double kWake = 4000, kEachWake = 1500;   // Getting the pool's threads to work.

bool ReadsInPlace(const Plan& plan) {
  return !plan.layer.is_packed && plan.products.multiply_unpacked;
}

}  // namespace

Plan::Plan(const Layer& layer, Pass pass, const Threads& threads)
    : layer(layer),
      kernels(CurrentInstructionSet()),
      products(kernels.products(layer.format)),
      sequences(layer),
      gates(GateCount(layer.cell)) {
  ChooseSplit(pass, threads);
  const int64_t part_rows = CeilDivide(layer.rows, parts);
  cohort_rows = CeilDivide(part_rows, CeilDivide(part_rows, Cohort::kMostRows));
  const double weight_bytes =
      WeightBytes() * gates * layer.hidden * (layer.input + layer.hidden) / slices;
  few_steps = AreFew(pass, CeilDivide(part_rows, cohort_rows) * sequences.longest(),
                     part_rows * sequences.longest(), weight_bytes);

  // Weights that fit the cache want a short block, which leaves them there. Larger ones are
  // streamed anew for each block, and a weight gradient is read and written for each.
  const bool fit = weight_bytes <= kOwnCacheBytes;
  const int64_t wanted = pass == Pass::kForward ? (fit ? 48 : 256) : (fit ? 128 : 384);
  block_rows = std::max(cohort_rows, std::min(wanted, cohort_rows * sequences.longest()));
  // Writing out a packed copy that overflows the cache costs as much as repacking several times.
  const bool repack = ReadsInPlace(*this) && !fit && layer.input <= kDepthBlock;
  few_blocks = few_steps || (repack && part_rows * sequences.longest() <= 4 * block_rows);
}

// Of one weight. Without the instruction, bfloat16 that is packed during the call stays in floats.
double Plan::WeightBytes() const {
  return layer.is_packed || products.cost < 1 ? 4.0 / ValuesInWord(layer.format) : 4.0;
}

// Whether packing would cost more than it saves. Forward it transposes, and so costs more, most of
// all when the copy overflows the core's own cache.
bool Plan::AreFew(Pass pass, double steps, double row_steps, double weight_bytes) const {
  if (!ReadsInPlace(*this)) return false;
  if (steps <= 2) return true;
  const int most_steps = weight_bytes <= kOwnCacheBytes ? 8 : 16;
  return pass == Pass::kForward && steps <= most_steps && row_steps <= 128;
}

Span Plan::Slice(int64_t columns, int slice) const {
  const int64_t vectors = CeilDivide(columns, kernels.lanes);
  const int64_t first = vectors * slice / slices * kernels.lanes;
  const int64_t end = vectors * (slice + 1) / slices * kernels.lanes;
  return {first, std::min(end, columns) - first, end - first};
}

void Plan::ChooseSplit(Pass pass, const Threads& threads) {
  const int64_t whole_streams = layer.groups * layer.directions;
  const int most_slices = std::min<int64_t>(CeilDivide(layer.hidden, kernels.lanes), threads.count);
  auto choose = [&](int new_parts, int new_slices) {
    parts = new_parts;
    slices = new_slices;
    workers = std::min<int64_t>(threads.count, streams() * slices);
  };
  auto most_parts = [&](int with_slices) {
    const int64_t teams = threads.count / with_slices;
    const int64_t each = with_slices > 1 ? teams / whole_streams : CeilDivide(teams, whole_streams);
    return static_cast<int>(std::min(layer.rows, each));
  };
  if (threads.forced_slices > 0) {
    const int forced = std::min(threads.forced_slices, most_slices);
    return choose(std::max(1, most_parts(forced)), forced);
  }

  double best = Nanoseconds(pass, 1, 1, 1);
  if (best < kWake) return;
  for (int try_slices = 1; try_slices <= most_slices; ++try_slices) {
    for (int try_parts = 1; try_parts <= most_parts(try_slices); ++try_parts) {
      const double time = Nanoseconds(pass, threads.count, try_parts, try_slices);
      if (time < best) {
        best = time;
        choose(try_parts, try_slices);
      }
    }
  }
}

double Plan::Nanoseconds(Pass pass, int threads, int parts, int slices) const {
  const bool backward = pass == Pass::kBackward;
  const int64_t tasks = layer.groups * layer.directions * parts * slices;
  const int64_t used = std::min<int64_t>(threads, tasks);
  const int64_t part_rows = CeilDivide(layer.rows, parts);
  const double row_steps = 1.0 * sequences.total() / (layer.groups * layer.rows) * part_rows;
  const double steps = 1.0 * sequences.longest() * CeilDivide(part_rows, Cohort::kMostRows);
  const double vectors = gates * CeilDivide(CeilDivide(layer.hidden, kernels.lanes), slices);
  const double column_bytes = WeightBytes() * vectors * kernels.lanes;
  const double recurrent_bytes = column_bytes * layer.hidden;
  const double weight_bytes = column_bytes * (layer.hidden + layer.input);

  const double near_bytes = std::min(recurrent_bytes, kOwnCacheBytes);
  const double reading =
      steps * (near_bytes * kNearByte + (recurrent_bytes - near_bytes) * kFarByte);
  const double per_depth = row_steps * vectors * kVectorProduct * products.cost;
  // Reading and multiplying overlap, but not fully.
  double time = std::max(per_depth * layer.hidden, reading) + reading / 4;
  time += per_depth * (backward ? 2 * layer.input + layer.hidden : layer.input);
  time += row_steps * vectors * kVectorGate;
  time += weight_bytes * kPackByte * (backward && parts > 1 ? 3 : 1) *
          (layer.is_packed || AreFew(pass, steps, row_steps, weight_bytes) ? 0.25 : 1);
  if (slices > 1) {
    const double exchanged = 4.0 * layer.hidden * (backward ? gates : 1) * (slices - 1) / slices;
    time += steps * (kMeeting + kEachGuest * slices) + row_steps * exchanged * kExchangeByte;
  }
  return time * CeilDivide(tasks, used) + (used > 1 ? kWake + kEachWake * used : 0);
}

Stream Plan::StreamAt(int64_t index, int64_t workspace) const {
  const int direction = index / parts % layer.directions;
  const int64_t group = index / parts / layer.directions;
  const int64_t set = group / (layer.groups / layer.weight_sets);
  Stream stream = {group,  index % parts, direction, workspace, layer.parameters[direction],
                   nullptr};
  Parameters<const float>& p = stream.parameters;
  if (!layer.is_packed) {
    p = SetOf(p, layer, set);
    return stream;
  }
  const int64_t words = set * (layer.packed.w_ih + layer.packed.w_hh),
                floats = set * layer.packed.vectors;
  p = {p.w_ih + words, p.w_hh + words, Offset(p.b_ih, floats), Offset(p.b_hh, floats),
       Offset(p.peephole, floats)};
  stream.scales = Offset(layer.scales[direction], floats);
  return stream;
}

}  // namespace jax_rnn
