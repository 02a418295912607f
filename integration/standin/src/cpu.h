// Lets CUDA C compile for the CPU. Threads run one at a time; those of a kernel that synchronises
// are fibres, which take turns at each barrier and shuffle.
#include <math.h>
#include <setjmp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __host__
#define __constant__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __expf expf
#define __logf logf

struct dim3 { unsigned x, y, z; };
static dim3 threadIdx, blockIdx, blockDim, gridDim;
static const int warpSize = 32;

namespace standin {
alignas(16) static char shared[228 << 10];

struct Barrier { unsigned arrived, passes; };
struct Fibre { ucontext_t context; bool has_ended; };
static const size_t STACK_BYTES = 64 << 10;
static Fibre fibres[1024];
static char *stacks;
static ucontext_t scheduler;
static jmp_buf on_trap;
static Barrier block_barrier, warp_barriers[32];
static unsigned long long exchange[1024], steps;
static unsigned thread, threads_left, lanes_left[32];
static bool has_trapped;
static void (*body)(const char *);
static const char *arguments;

static void become(unsigned index) {
  thread = index;
  threadIdx = {index % blockDim.x, index / blockDim.x % blockDim.y, index / blockDim.x / blockDim.y};
}

// A thread that has ended no longer counts, as on a GPU.
template <class Count> void meet(Barrier &barrier, Count expected) {
  unsigned pass = barrier.passes;
  barrier.arrived++, steps++;
  while (barrier.passes == pass && barrier.arrived < expected()) swapcontext(&fibres[thread].context, &scheduler);
  if (barrier.passes == pass) barrier = {0, pass + 1};
  steps++;
}

static void meet_warp(unsigned mask) {
  meet(warp_barriers[thread / 32], [=] { return (unsigned)__builtin_popcount(mask & lanes_left[thread / 32]); });
}

template <class T> T shuffle(unsigned mask, T value, int lane, int width) {
  memcpy(&exchange[thread], &value, sizeof value);
  meet_warp(mask);
  if (lane >= 0 && lane < width) memcpy(&value, &exchange[thread / width * width + lane], sizeof value);
  meet_warp(mask);
  return value;
}

static void fibre_main() {
  body(arguments);
  fibres[thread].has_ended = true;
  threads_left--, steps++;
  lanes_left[thread / 32] &= ~(1u << thread % 32);
}

static void run_fibres(unsigned threads) {
  if (!stacks) stacks = (char *)malloc(1024 * STACK_BYTES);
  block_barrier = {};
  memset(warp_barriers, 0, sizeof warp_barriers);
  memset(lanes_left, 0, sizeof lanes_left);
  for (unsigned index = 0; index < threads; index++) {
    ucontext_t &context = fibres[index].context;
    getcontext(&context);
    context.uc_stack = {stacks + index * STACK_BYTES, 0, STACK_BYTES};
    context.uc_link = &scheduler;
    makecontext(&context, fibre_main, 0);
    fibres[index].has_ended = false;
    lanes_left[index / 32] |= 1u << index % 32;
  }
  for (threads_left = threads; threads_left && !has_trapped;) {
    unsigned long long before = steps;
    for (unsigned index = threads; index-- && !has_trapped;)
      if (!fibres[index].has_ended) become(index), swapcontext(&scheduler, &fibres[index].context);
    // A barrier that some thread can never reach.
    if (steps == before) has_trapped = true;
  }
}

// What Rust needs to know of a parameter.
struct Parameter { size_t bytes, pointee_bytes, is_const; };
template <class T> struct Describe { static constexpr Parameter value{sizeof(T), 0, 0}; };
template <class T> struct Describe<T *> { static constexpr Parameter value{8, sizeof(T), 0}; };
template <class T> struct Describe<const T *> { static constexpr Parameter value{8, sizeof(T), 1}; };
template <> struct Describe<void *> : Describe<char *> {};
template <> struct Describe<const void *> : Describe<const char *> {};

template <class... A> const Parameter *describe(void (*)(A...)) {
  static const Parameter list[] = {Describe<A>::value..., {0, 0, 0}};
  return list;
}

template <class T> inline T take(const char *&next) {
  T value;
  memcpy(&value, next, sizeof value);
  next += (sizeof value + 15) / 16 * 16;
  return value;
}

template <auto kernel, class = decltype(kernel)> struct Call;
template <auto kernel, class... A> struct Call<kernel, void (*)(A...)> {
  Call(A... values) { kernel(values...); }
  // Braces evaluate from left to right.
  static void with(const char *next) { Call{take<A>(next)...}; }
};

// Blocks and threads run from the last to the first, which nothing correct can depend on.
template <auto kernel> bool run(const unsigned *shape, const char *parameters) {
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], shape[4], shape[5]};
  body = Call<kernel>::with, arguments = parameters, has_trapped = false;
  if (_setjmp(on_trap)) return false;
  for (blockIdx.z = gridDim.z; blockIdx.z--;)
    for (blockIdx.y = gridDim.y; blockIdx.y--;)
      for (blockIdx.x = gridDim.x; blockIdx.x-- && !has_trapped;) {
        memset(shared, 0xff, shape[6]);
        if (STANDIN_HAS_FIBRES) run_fibres(blockDim.x * blockDim.y * blockDim.z);
        else
          for (threadIdx.z = blockDim.z; threadIdx.z--;)
            for (threadIdx.y = blockDim.y; threadIdx.y--;)
              for (threadIdx.x = blockDim.x; threadIdx.x--;) Call<kernel>::with(parameters);
      }
  return !has_trapped;
}

template <class To, class From> To bits_as(From from) { return __builtin_bit_cast(To, from); }

// The PTX instructions that inline `asm` may use.
inline void cvt_rn_f16_f32(unsigned short &to, float from) { to = bits_as<unsigned short>((_Float16)from); }
inline void cvt_f32_f16(float &to, unsigned short from) { to = bits_as<_Float16>(from); }
inline void read_globaltimer(unsigned long long &nanoseconds) {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  nanoseconds = now.tv_sec * 1000000000ull + now.tv_nsec;
}
}  // namespace standin

[[noreturn]] inline void __trap() {
  standin::has_trapped = true;
  if (STANDIN_HAS_FIBRES) setcontext(&standin::scheduler);
  _longjmp(standin::on_trap, 1);
}

inline void __syncthreads() { standin::meet(standin::block_barrier, [] { return standin::threads_left; }); }
inline void __syncwarp(unsigned mask = ~0u) { standin::meet_warp(mask); }
inline void __threadfence() {}

#define STANDIN_SHUFFLE(name, source) \
  template <class T> T name(unsigned mask, T value, int operand, int width = 32) { \
    int lane = standin::thread % width; \
    return standin::shuffle(mask, value, source, width); \
  }
STANDIN_SHUFFLE(__shfl_sync, operand % width)
STANDIN_SHUFFLE(__shfl_up_sync, lane - operand)
STANDIN_SHUFFLE(__shfl_down_sync, lane + operand)
STANDIN_SHUFFLE(__shfl_xor_sync, lane ^ operand)

template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }

#define STANDIN_ATOMIC(name, result) \
  template <class T> T name(T *at, decltype(+*at) value) { \
    T old = *at; \
    *at = result; \
    return old; \
  }
STANDIN_ATOMIC(atomicAdd, old + value)
STANDIN_ATOMIC(atomicSub, old - value)
STANDIN_ATOMIC(atomicMin, min(old, value))
STANDIN_ATOMIC(atomicMax, max(old, value))
STANDIN_ATOMIC(atomicAnd, old & value)
STANDIN_ATOMIC(atomicOr, old | value)
STANDIN_ATOMIC(atomicExch, value)
template <class T> T atomicCAS(T *at, decltype(+*at) expected, decltype(+*at) value) {
  return atomicExch(at, *at == expected ? value : *at);
}

inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline unsigned __float_as_uint(float value) { return standin::bits_as<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return standin::bits_as<float>(bits); }
