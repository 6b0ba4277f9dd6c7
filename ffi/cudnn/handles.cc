#include "handles.h"

#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace jax_rnn::cudnn {
namespace {

// A handle stays with one stream, because the work it queued may still use its inner buffers.
struct Pool {
  std::mutex mutex;
  std::map<std::pair<int, Stream>, std::vector<Handle>> idle;
};

// Never destroyed: cudnnDestroy waits for the device, which may be gone at exit.
Pool& ThePool() {
  static Pool* pool = new Pool;
  return *pool;
}

}  // namespace

BorrowedHandle::BorrowedHandle(const Device& device) : device_(device) {
  {
    std::lock_guard lock(ThePool().mutex);
    std::vector<Handle>& idle = ThePool().idle[{device.ordinal, device.stream}];
    if (!idle.empty()) {
      handle_ = idle.back();
      idle.pop_back();
    }
  }
  if (!handle_) JAX_RNN_CALL(cudnnCreate, &handle_);
  JAX_RNN_CALL(cudnnSetStream, handle_, device.stream);
}

BorrowedHandle::~BorrowedHandle() {
  std::lock_guard lock(ThePool().mutex);
  ThePool().idle[{device_.ordinal, device_.stream}].push_back(handle_);
}

}  // namespace jax_rnn::cudnn
