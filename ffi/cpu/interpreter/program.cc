#include "program.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace jax_rnn {
namespace {

constexpr int64_t kMostRecords = 1 << 16, kMostWidth = 1 << 20;

#define JAX_RNN_OPERANDS(name, operands, result) operands,
constexpr int kOperandCounts[] = {JAX_RNN_ELEMENTWISE(JAX_RNN_OPERANDS)};
constexpr int kIntegerOperandCounts[] = {JAX_RNN_ON_INTEGERS(JAX_RNN_OPERANDS)};

void Require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

template <class Record>
std::vector<Record> AsRecords(const std::vector<int32_t>& words) {
  constexpr size_t kWords = sizeof(Record) / sizeof(int32_t);
  Require(words.size() % kWords == 0, "the program ends within a record");
  Require(words.size() / kWords <= kMostRecords, "the program is too long");
  std::vector<Record> records(words.size() / kWords);
  if (!words.empty()) std::memcpy(records.data(), words.data(), words.size() * sizeof(int32_t));
  return records;
}

class Checker {
 public:
  Checker(const Program& program, const Job& job, Section section, const Instruction& instruction)
      : program_(program), job_(job), section_(section), in_(instruction) {}

  void Run() const {
    Require(in_.op >= 0 && in_.op < kOpCount, "its operation is unknown");
    Require(in_.width > 0 && in_.width <= kMostWidth, "its width is out of range");
    const int64_t width = in_.width, extra = in_.extra;
    const int64_t optional = in_.from[1].slot < 0 ? 0 : 1;
    if (IsElementwise(in_.op) && in_.op != kFused) {
      const int count = in_.op < kFused ? kOperandCounts[in_.op]
                                        : kIntegerOperandCounts[in_.op - kFirstOnIntegers];
      return Operands(width, width * (count > 0), width * (count > 1), width * (count > 2));
    }
    switch (in_.op) {
      case kFused:
        Require(extra >= 0 && extra < 3 && in_.offset >= 0 && in_.offset < 4, "it fuses nothing");
        return Operands(width, width, width, width);
      case kLoad:
        InArray(job_.arguments, width, section_ == kSetup);
        return Operands(width, 0, 0, 0);
      case kStore:
        Require(section_ != kSetup, "it stores before there are rows");
        InArray(job_.results, width, false);
        return Operands(0, width, 0, 0);
      case kAddUp:
        Require(section_ != kSetup, "it adds up before there are rows");
        InArray(job_.results, width, true);
        return Operands(0, width, width * optional, 0);
    }
    Require(extra > 0 && extra <= kMostWidth, "its second size is out of range");
    const int64_t parts = in_.parts();
    Require(parts > 0, "it has no parts");
    if (ReadsPanels(in_.op)) return OnPanels();
    if (in_.op >= kTake) return ByIndices();
    switch (in_.op) {
      case kLargest:
        Require(in_.offset > 0 && width % in_.offset == 0 && width / in_.offset <= extra,
                "it asks for more places than its parts have");
        return Operands(width, in_.offset * extra, 0, 0);
      case kRunningSum:
        Require(width % extra == 0, "its width is not a whole number of parts");
        return Operands(width, width, 0, 0);
      case kPermute:
        Require(in_.offset >= 0 && in_.offset + width <= int64_t(program_.tables.size()),
                "its table is out of range");
        for (int64_t i = 0; i < width; ++i) {
          const int32_t column = program_.tables[in_.offset + i];
          Require(column >= 0 && column < extra, "its table points outside its operand");
        }
        return Operands(width, extra, 0, 0);
      case kPack:
      case kPackTransposed:
        Require(section_ == kSetup, "it packs outside the setup");
        InArray(job_.arguments, width * extra, true);
        return Matrix(in_.to);
      case kProduct:
      case kProductOfParts:
        Matrix(in_.from[1]);
        Vector(in_.to, parts * width, true);
        Vector(in_.from[0], parts * extra, false);
        return Vector(in_.from[2], in_.from[2].slot < 0 ? 0 : parts * width, false);
      case kOuter:
      case kOuterOfParts:
        Require(section_ != kSetup, "it adds up before there are rows");
        InArray(job_.results, width * extra, true);
        return Operands(0, parts * extra, parts * width, 0);
      default:
        const bool is_sum = in_.op == kReduceSum || in_.op == kFoldSum;
        return Operands(width, width * extra, width * extra * optional * is_sum, 0);
    }
  }

 private:
  void OnPanels() const {
    const int64_t width = in_.width, depth = in_.extra, columns = InWhole(kPanel, width);
    const bool is_int8 = in_.op == kInt8Panels;
    Require(!is_int8 || depth <= kMostInt8Depth, "it is too deep for int8");
    const int64_t words = CeilDivide(depth, ValuesInWord(FormatOfPanels(in_.op)));
    InArray(job_.arguments, columns * words, true);
    Operands(width, depth, is_int8 * (columns + depth), in_.from[2].slot < 0 ? 0 : width);
  }

  void ByIndices() const {
    const int64_t width = in_.width, size = in_.extra, count = in_.offset;
    Require(width % size == 0, "its width is not a whole number of entries");
    if (in_.op == kLookup || in_.op == kSumByIndex) {
      Require(section_ != kSetup, "it follows indices before there are rows");
      Require(in_.offset == 0, "it does not take all of its array");
      InArray(in_.op == kLookup ? job_.arguments : job_.results, size, true);
      return Operands(in_.op == kLookup ? width : 0, width / size, in_.op == kLookup ? 0 : width,
                      0);
    }
    Require(count > 0, "it has no entries");
    if (in_.op == kTake) return Operands(width, width / size, count * size, 0);
    Operands(width, count, count * size, width);
  }

  // A width of 0 stands for an operand that must be absent.
  void Operands(int64_t to, int64_t a, int64_t b, int64_t c) const {
    Vector(in_.to, to, true);
    Vector(in_.from[0], a, false);
    Vector(in_.from[1], b, false);
    Vector(in_.from[2], c, false);
  }

  const Slot& SlotOf(const Operand& operand) const {
    Require(operand.slot >= 0 && operand.slot < int64_t(program_.slots.size()), "it names no slot");
    return program_.slots[operand.slot];
  }

  void Vector(const Operand& operand, int64_t width, bool written) const {
    if (width == 0) return Require(operand.slot == -1, "it has an operand too many");
    const Slot& slot = SlotOf(operand);
    Require(!operand.repeated || (!written && IsElementwise(in_.op)), "it cannot repeat a column");
    Require(operand.column >= 0 && operand.column + (operand.repeated ? 1 : width) <= slot.width,
            "its columns are outside their slot");
    const bool on_cohort = section_ == kBegin || section_ == kStep || section_ == kEnd;
    const bool on_block = section_ == kBefore || section_ == kStep || section_ == kAfter;
    const bool allowed[] = {!written || section_ == kSetup,
                            section_ != kSetup && !IsOnMatrices(in_.op), on_cohort, on_block,
                            false};
    Require(allowed[slot.kind], "its slot is of the wrong kind");
  }

  void Matrix(const Operand& operand) const {
    const Slot& slot = SlotOf(operand);
    Require(slot.kind == kPacked && slot.width == in_.width && slot.depth == in_.extra &&
                operand.column == 0,
            "its matrix has another shape");
    for (const Operand& other : in_.from) {
      Require(IsProduct(in_.op) || other.slot == -1, "it has an operand too many");
    }
  }

  void InArray(const std::vector<Array>& arrays, int64_t count, bool by_set) const {
    Require(in_.array >= 0 && in_.array < int64_t(arrays.size()), "it names no array");
    const Array& array = arrays[in_.array];
    const int64_t first = in_.op == kOuterOfParts ? 0 : in_.offset;
    Require(first >= 0 && first + count <= array.width, "it is outside its array");
    const bool has_steps = section_ != kBegin && section_ != kEnd;
    Require(by_set ? array.kind == kBySet : array.kind == kByRow || (array.kind && has_steps),
            "its array is of the wrong kind");
  }

  const Program& program_;
  const Job& job_;
  const Section section_;
  const Instruction& in_;
};

}  // namespace

Program::Program(const std::vector<int32_t>& slot_words, const std::vector<int32_t>& code_words,
                 const std::vector<int32_t>& sections, std::vector<int32_t> table_words)
    : slots(AsRecords<Slot>(slot_words)),
      code(AsRecords<Instruction>(code_words)),
      tables(std::move(table_words)) {
  Require(sections.size() == kSectionCount, "the program has the wrong number of sections");
  starts[0] = 0;
  for (int section = 0; section < kSectionCount; ++section) {
    Require(sections[section] >= 0, "a section has a negative length");
    starts[section + 1] = starts[section] + sections[section];
  }
  Require(starts[kSectionCount] == int64_t(code.size()), "the sections do not cover the code");
  for (const Slot& slot : slots) {
    Require(slot.kind >= 0 && slot.kind <= kPacked, "a slot is of no known kind");
    Require(
        slot.width > 0 && slot.width <= kMostWidth && slot.depth >= 0 && slot.depth <= kMostWidth,
        "a slot's size is out of range");
  }
}

void Check(const Program& program, const Job& job) {
  for (int section = 0; section < kSectionCount; ++section) {
    for (int64_t at = program.starts[section]; at < program.starts[section + 1]; ++at) {
      try {
        Checker(program, job, static_cast<Section>(section), program.code[at]).Run();
      } catch (const std::invalid_argument& error) {
        throw std::invalid_argument("instruction " + std::to_string(at) +
                                    " is malformed: " + error.what());
      }
    }
  }
}

const char* OperationNames() {
#define JAX_RNN_NAME(name, operands, result) #name " "
#define JAX_RNN_INTEGER_NAME(name, operands, result) " int_" #name
  static const std::string names = std::string(JAX_RNN_ELEMENTWISE(JAX_RNN_NAME)) + kOtherOpNames +
                                   JAX_RNN_ON_INTEGERS(JAX_RNN_INTEGER_NAME);
  return names.c_str();
}

}  // namespace jax_rnn
