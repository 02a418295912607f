// The 16-bit floats. NVRTC has no headers of its own, and a toolkit may not be installed.
// They are for storage: arithmetic on them is done in float.
#define FENCEWORK_COMPOUND_OPERATORS(type) \
  __device__ type &operator+=(float other) { return *this = float(*this) + other; } \
  __device__ type &operator-=(float other) { return *this = float(*this) - other; } \
  __device__ type &operator*=(float other) { return *this = float(*this) * other; } \
  __device__ type &operator/=(float other) { return *this = float(*this) / other; }

struct f16 {
  unsigned short bits;
  f16() = default;
  __device__ f16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  FENCEWORK_COMPOUND_OPERATORS(f16)
};

struct bf16 {
  unsigned short bits;
  bf16() = default;
  // Rounds to the nearest, ties to even. A NaN stays one.
  __device__ bf16(float value) {
    unsigned wide = __float_as_uint(value);
    bits = value != value ? (wide >> 16) | 0x40 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
  FENCEWORK_COMPOUND_OPERATORS(bf16)
};

#undef FENCEWORK_COMPOUND_OPERATORS

// Numbers every thread of the grid, block by block.
__device__ inline size_t fencework_tid() {
  size_t block = blockIdx.x + (size_t)gridDim.x * (blockIdx.y + (size_t)gridDim.y * blockIdx.z);
  unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  return block * (blockDim.x * blockDim.y * blockDim.z) + thread;
}
