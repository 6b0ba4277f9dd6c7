// Working memory. XLA's scratch allocator always fails on the CPU.

#ifndef JAX_RNN_CPU_SCRATCH_H_
#define JAX_RNN_CPU_SCRATCH_H_

#include <cstddef>
#include <cstdint>

namespace jax_rnn {

// One block, cut into uninitialized arrays that start on cache lines. Blocks are reused by later
// calls, since the first touch of fresh pages can cost as much as a layer's arithmetic.
class Scratch {
 public:
  // Calls `lay_out(*this)` twice: to add up the sizes, when Take returns null, and to hand out the
  // arrays. Throws std::bad_alloc.
  template <class LayOut>
  explicit Scratch(LayOut lay_out) {
    lay_out(*this);
    Acquire();
    lay_out(*this);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Room for `rows * columns` values.
  template <class T = float>
  T* Take(int64_t rows, int64_t columns = 1) {
    return static_cast<T*>(TakeBytes(rows, columns, sizeof(T)));
  }

 private:
  struct Block {
    char* data = nullptr;
    size_t size = 0;
    ~Block();
  };

  void Acquire();
  void* TakeBytes(int64_t rows, int64_t columns, size_t each);

  Block block_;
  size_t used_ = 0;
};

// Asks for huge pages under a large buffer that is about to be written all over.
void PreferHugePages(void* data, size_t bytes);

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_SCRATCH_H_
