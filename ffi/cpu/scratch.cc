#include "scratch.h"

#include <sys/mman.h>

#include <cstdlib>
#include <mutex>
#include <new>
#include <utility>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
constexpr size_t kRedZone = 128;  // Lets the sanitizer see an overrun from one array to the next.
#else
#define ASAN_POISON_MEMORY_REGION(data, size)
#define ASAN_UNPOISON_MEMORY_REGION(data, size)
constexpr size_t kRedZone = 0;
#endif

namespace jax_rnn {
namespace {

constexpr size_t kAlignment = 128;  // A pair of cache lines, so that no two threads share one.
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMostBytes = size_t{1} << 46;
// The most that idle blocks hold, as docs/implementations.md states.
constexpr size_t kMostIdleBytes = size_t{256} << 20;
constexpr int kMostIdleBlocks = 16;

constexpr size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

struct Idle {
  char* data;
  size_t size;
};

// A stack: the block used last is the one still in cache.
std::mutex idle_mutex;
Idle idle[kMostIdleBlocks];
int idle_blocks = 0;
size_t idle_bytes = 0;

Idle PopIdle() {
  const std::lock_guard<std::mutex> lock(idle_mutex);
  if (idle_blocks == 0) return {nullptr, 0};
  idle_bytes -= idle[--idle_blocks].size;
  return idle[idle_blocks];
}

bool PushIdle(Idle block) {
  const std::lock_guard<std::mutex> lock(idle_mutex);
  if (idle_blocks == kMostIdleBlocks || idle_bytes + block.size > kMostIdleBytes) return false;
  idle_bytes += block.size;
  idle[idle_blocks++] = block;
  return true;
}

}  // namespace

void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  const uintptr_t begin = RoundUp(reinterpret_cast<uintptr_t>(data), kHugePage);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kHugePage * kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Scratch::Block::~Block() {
  if (data && !PushIdle({data, size})) std::free(data);
}

void Scratch::Acquire() {
  const size_t needed = std::exchange(used_, 0);
  Idle block = PopIdle();
  if (block.size < needed) {
    std::free(block.data);
    // Contiguous pages also spread the packed weights evenly over the second cache's sets.
    const size_t unit = needed >= kHugePage / 4 ? kHugePage : kAlignment;
    block.size = RoundUp(needed, unit);
    void* data = nullptr;
    if (posix_memalign(&data, unit, block.size) != 0) throw std::bad_alloc();
    block.data = static_cast<char*>(data);
    PreferHugePages(block.data, block.size);
  }
  block_.data = block.data;
  block_.size = block.size;
  ASAN_POISON_MEMORY_REGION(block.data, block.size);
}

void* Scratch::TakeBytes(int64_t rows, int64_t columns, size_t each) {
  size_t bytes;
  if (__builtin_mul_overflow(rows, columns, &bytes) || bytes > kMostBytes || used_ > kMostBytes) {
    throw std::bad_alloc();
  }
  bytes *= each;
  const size_t offset = std::exchange(used_, used_ + RoundUp(bytes, kAlignment) + kRedZone);
  if (!block_.data) return nullptr;
  ASAN_UNPOISON_MEMORY_REGION(block_.data + offset, bytes);
  return block_.data + offset;
}

}  // namespace jax_rnn
