// Stands in for ffi/cuda/kernel/device.cuh. It includes nothing, so a kernel compiles quickly.

#define DEVICE inline
#define KERNEL extern "C" __attribute__((visibility("default"))) void
#define EACH(i, count) for (int i = 0; i < (count); ++i)
#define ONE_BY_ONE EACH

using u32 = unsigned int;
using i64 = long long;

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 at[kCount];
};

extern "C" {
int thread_index();
int block_index();
int block_count();
void sync_warp();
void sync_block();
u32 word_from_lane(u32 word, int lane);
u32 to_tf32(float value);
u32 to_bfloat16_pair(float low, float high);
u32 to_float16_pair(float low, float high);
float from_float16(unsigned short half);
void mma_tf32(float (&sums)[4], Words<4> a, u32 b0, u32 b1);
void mma_bfloat16(float (&sums)[4], Words<4> a, u32 b0, u32 b1);
void mma_float16(float (&sums)[4], Words<4> a, u32 b0, u32 b1);
u32 microseconds();
void rest();
void give_up();
void raise_flag(void* mail, i64 word, u32 value);
u32 read_flag(const void* mail, i64 word);
void sync_cluster();
void start_counter(int counter);
void expect_bytes(int counter, int bytes);
bool has_ended(int counter, int parity);

// These check each access.
void* simulated_element(const void* array, i64 index, int size, bool is_written);
void simulated_load_shared(int word, u32* words, int count);
void simulated_store_shared(int word, const u32* words, int count);
void simulated_post(void* mail, i64 word, const u32* words, int count);
void simulated_send(int peer, int word, const u32* words, int count, int counter);

float acosf(float), acoshf(float), asinf(float), asinhf(float), atanf(float), atanhf(float);
float cbrtf(float), ceilf(float), cosf(float), coshf(float), erff(float), erfcf(float);
float erfinvf(float), expf(float), exp2f(float), expm1f(float), fabsf(float), floorf(float);
float lgammaf(float), logf(float), log1pf(float), log2f(float), rintf(float), roundf(float);
float sinf(float), sinhf(float), sqrtf(float), tanf(float), tanhf(float);
float atan2f(float, float), fmodf(float, float), powf(float, float);
}

inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline int count_ones(u32 word) {
  int count = 0;
  for (; word; word >>= 1) count += word & 1;
  return count;
}

inline int leading_zeros(u32 word) { return word ? __builtin_clz(word) : 32; }
inline u32 float_to_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float bits_to_float(u32 word) { return __builtin_bit_cast(float, word); }

template <class T>
T load(const void* array, i64 index) {
  return *static_cast<T*>(simulated_element(array, index, sizeof(T), false));
}

template <class T>
void store(void* array, i64 index, T value) {
  *static_cast<T*>(simulated_element(array, index, sizeof(T), true)) = value;
}

template <class T>
void prefetch(const void* array, i64 index) {
  load<T>(array, index);
}

inline u32 load_shared(int word) {
  u32 value;
  simulated_load_shared(word, &value, 1);
  return value;
}

inline Words<4> load_four_shared(int word) {
  Words<4> words;
  simulated_load_shared(word, words.at, 4);
  return words;
}

template <int kCount>
void store_shared(int word, Words<kCount> words) {
  simulated_store_shared(word, words.at, kCount);
}

template <int kCount>
void post(void* mail, i64 word, Words<kCount> words) {
  simulated_post(mail, word, words.at, kCount);
}

inline Words<4> collect(const void* mail, i64 word) {
  if (word % 4) give_up();
  return load<Words<4>>(mail, word / 4);
}

template <int kCount>
void send(int peer, int word, Words<kCount> words, int counter) {
  simulated_send(peer, word, words.at, kCount, counter);
}
