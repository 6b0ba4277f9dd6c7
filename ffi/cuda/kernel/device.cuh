// All that only a GPU can do. tests/cuda_kernel/simulator has the same functions for a CPU.
// NVRTC has no headers, so this is PTX. Shared memory is addressed in words of 32 bits.

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(kThreads, 1) void
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define ONE_BY_ONE(i, count) _Pragma("unroll 1") for (int i = 0; i < (count); ++i)

using u32 = unsigned int;
using i64 = long long;

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 at[kCount];
};

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE u32 word_from_lane(u32 word, int lane) { return __shfl_sync(~0u, word, lane); }

// Numbers.

DEVICE u32 float_to_bits(float value) { return __float_as_uint(value); }
DEVICE float bits_to_float(u32 word) { return __uint_as_float(word); }
DEVICE int count_ones(u32 word) { return __popc(word); }
DEVICE int leading_zeros(u32 word) { return __clz(word); }

DEVICE u32 to_tf32(float value) {
  u32 word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
  return word;
}

DEVICE u32 to_bfloat16_pair(float low, float high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

DEVICE u32 to_float16_pair(float low, float high) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

DEVICE float from_float16(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// Tensor cores. A warp adds a product of 16 by 8 words and 8 words by 8 to `sums`.
// All its lanes must take part, so the instruction may not be moved into a branch.

#define DEFINE_MMA(name, kind)                                                                     \
  DEVICE void name(float (&sums)[4], Words<4> a, u32 b0, u32 b1) {                                 \
    asm volatile("mma.sync.aligned." kind " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
                 : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));      \
  }
DEFINE_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
DEFINE_MMA(mma_bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_float16, "m16n8k16.row.col.f32.f16.f16.f32")

// Arrays in global memory.

template <class T>
DEVICE T load(const void* array, i64 index) {
  return static_cast<const T*>(array)[index];
}

template <class T>
DEVICE void store(void* array, i64 index, T value) {
  static_cast<T*>(array)[index] = value;
}

template <class T>
DEVICE void prefetch(const void* array, i64 index) {
  asm volatile("prefetch.L2 [%0];" ::"l"(static_cast<const T*>(array) + index));
}

// Shared memory. As PTX, loads of weights are not hoisted into registers that are not there.

DEVICE u32 shared_address(int word) {
  extern __shared__ Words<4> shared_memory[];
  return static_cast<u32>(__cvta_generic_to_shared(shared_memory)) + 4 * word;
}

DEVICE u32 load_shared(int word) {
  u32 value;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(word)) : "memory");
  return value;
}

DEVICE Words<4> load_four_shared(int word) {
  Words<4> v;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
               : "r"(shared_address(word))
               : "memory");
  return v;
}

DEVICE void store_shared(int word, Words<1> v) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(shared_address(word)), "r"(v.at[0]) : "memory");
}

DEVICE void store_shared(int word, Words<2> v) {
  asm volatile("st.shared.v2.u32 [%0], {%1,%2};" ::"r"(shared_address(word)), "r"(v.at[0]),
               "r"(v.at[1])
               : "memory");
}

DEVICE void store_shared(int word, Words<4> v) {
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(word)), "r"(v.at[0]),
               "r"(v.at[1]), "r"(v.at[2]), "r"(v.at[3])
               : "memory");
}

// Waiting.

DEVICE u32 microseconds() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds >> 10;
}

DEVICE void rest() { asm volatile("nanosleep.u32 256;"); }
DEVICE void give_up() { asm volatile("trap;"); }

// Mail. What a block posts before a barrier is there for whoever sees a flag that it raises after.

template <int kCount>
DEVICE void post(void* mail, i64 word, Words<kCount> v) {
  store(static_cast<u32*>(mail) + word, 0, v);
}

DEVICE Words<4> collect(const void* mail, i64 word) {
  Words<4> v;
  asm volatile("ld.relaxed.gpu.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
               : "l"(static_cast<const u32*>(mail) + word)
               : "memory");
  return v;
}

DEVICE void raise_flag(void* mail, i64 word, u32 value) {
  asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(static_cast<u32*>(mail) + word), "r"(value)
               : "memory");
}

DEVICE u32 read_flag(const void* mail, i64 word) {
  u32 value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];"
               : "=r"(value)
               : "l"(static_cast<const u32*>(mail) + word)
               : "memory");
  return value;
}

// Clusters, from compute capability 9.0. A counter is an `mbarrier`: two words of shared memory.

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void start_counter(int counter) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(counter)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The counter's phase ends once it has been told this, and so many bytes have come.
DEVICE void expect_bytes(int counter, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [%0], %1;" ::"r"(
                   shared_address(counter)),
               "r"(bytes)
               : "memory");
}

DEVICE bool has_ended(int counter, int parity) {
  u32 has;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
      " selp.b32 %0, 1, 0, p; }"
      : "=r"(has)
      : "r"(shared_address(counter)), "r"(parity)
      : "memory");
  return has;
}

DEVICE u32 peer_address(int peer, int word) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(word)), "r"(peer));
  return address;
}

// Stores words in a peer's shared memory, and counts their bytes on its counter.
#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"

DEVICE void send(int peer, int word, Words<1> v, int counter) {
  asm volatile(SEND ".b32 [%0], %2, [%1];" ::"r"(peer_address(peer, word)),
               "r"(peer_address(peer, counter)), "r"(v.at[0])
               : "memory");
}

DEVICE void send(int peer, int word, Words<2> v, int counter) {
  asm volatile(SEND ".v2.b32 [%0], {%2,%3}, [%1];" ::"r"(peer_address(peer, word)),
               "r"(peer_address(peer, counter)), "r"(v.at[0]), "r"(v.at[1])
               : "memory");
}

DEVICE void send(int peer, int word, Words<4> v, int counter) {
  asm volatile(SEND ".v4.b32 [%0], {%2,%3,%4,%5}, [%1];" ::"r"(peer_address(peer, word)),
               "r"(peer_address(peer, counter)), "r"(v.at[0]), "r"(v.at[1]), "r"(v.at[2]),
               "r"(v.at[3])
               : "memory");
}
