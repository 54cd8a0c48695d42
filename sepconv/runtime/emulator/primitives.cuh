// The host twin of kernels/primitives.cuh. tests/test_primitives.py compares it with the hardware.
#pragma once

#define __device__
#define SEPCONV_DEVICE inline

#include "machine.h"
#include "types.cuh"

#define threadIdx sepconv::machine::thread_index
#define blockIdx sepconv::machine::block_index
#define blockDim sepconv::machine::block_size
#define gridDim sepconv::machine::grid_size
#define __syncthreads sepconv::machine::barrier
#define __syncwarp sepconv::machine::warp_barrier

#define SEPCONV_KERNEL(name, Kernel)                                                 \
  extern "C" __attribute__((visibility("default"))) void name(const void* packed) {  \
    if (blockDim.x > Kernel::kMaxThreads) {                                          \
      sepconv::machine::fault("the block is larger than the kernel's launch bound"); \
    }                                                                                \
    sepconv::Arguments<Kernel::Tiling> arguments;                                    \
    __builtin_memcpy(&arguments, packed, sizeof(arguments));                         \
    Kernel::run(arguments.call, arguments.tiling);                                   \
  }

namespace sepconv {

template <class Word>
Word pinned(Word value) {
  return value;
}

template <class Address>
Address opaque(Address address) {
  return address;
}

// Numbers

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline double as_double(u64 bits) { return __builtin_bit_cast(double, bits); }
inline u64 as_bits(double value) { return __builtin_bit_cast(u64, value); }

inline u32 select_bytes(u32 low, u32 high, u32 selector) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= u32((low | u64(high) << 32) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return word;
}

inline float half_to_float(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16, magnitude = u32(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return as_float(sign | magnitude | 0x7f800000);
  return as_float(sign | magnitude) * 0x1p112f;  // the difference of the exponent biases
}

inline u32 round_to_half(float value) {
  const u32 sign = as_bits(value) >> 16 & 0x8000, bits = as_bits(value) & 0x7fffffff;
  if (value != value) return 0x7fff;
  if (as_float(bits) >= 65520.0f) return sign | 0x7c00;
  if (as_float(bits) < 0x1p-14f) return sign | u32(__builtin_rintf(as_float(bits) * 0x1p24f));
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline u32 pack_pair(Half, float low, float high) {
  return round_to_half(low) | round_to_half(high) << 16;
}

inline u32 pack_pair(BFloat16, float low, float high) {
  return round_to_bfloat16(as_bits(low)) | round_to_bfloat16(as_bits(high)) << 16;
}

constexpr u32 kTf32Mask = 0xffffe000;

inline float round_to_tf32(float value) {
  return as_float((as_bits(value) + (__builtin_isfinite(value) ? 0x1000 : 0)) & kTf32Mask);
}

template <class Real>
Real at_least(Real x, Real low) {
  return x < low ? low : x;
}

template <class Real>
Real at_most(Real x, Real high) {
  return x > high ? high : x;
}

inline float logistic(float x) { return 1 / (1 + __builtin_expf(-x)); }
inline double logistic(double x) { return 1 / (1 + __builtin_exp(-x)); }
inline float error_function(float x) { return __builtin_erff(x); }
inline double error_function(double x) { return __builtin_erf(x); }

// Memory

template <int kBytes>
Bits<kBytes> read(const char* address) {
  Bits<kBytes> bits = {};
  machine::read_global(address, &bits, kBytes);
  return bits;
}

template <int kBytes>
Bits<kBytes> read(int offset) {
  Bits<kBytes> bits = {};
  machine::read_shared(offset, &bits, kBytes);
  return bits;
}

template <int kBytes, class Address>
Bits<kBytes> read_or_zero(bool wanted, Address address) {
  return wanted ? read<kBytes>(address) : Bits<kBytes>{};
}

template <int kBytes>
void write_if(bool wanted, char* address, Bits<kBytes> bits) {
  if (wanted) machine::write_global(address, &bits, kBytes);
}

template <int kBytes>
void write_if(bool wanted, int offset, Bits<kBytes> bits) {
  if (wanted) machine::write_shared(offset, &bits, kBytes);
}

inline void prefetch_if(bool wanted, const char* address) { read_or_zero<2>(wanted, address); }

template <int kBytes = kVectorBytes>
void copy_async(int offset, const char* address) {
  machine::copy_async(offset, address, kBytes);
}

using machine::wait_for_copies;

// Tensor cores

template <int kMatrices>
__attribute__((noinline)) void load_matrices(u32 (&words)[kMatrices], int row_offset) {
  const int lane = threadIdx.x % kWarpSize;
  const auto row = read_or_zero<kVectorBytes>(lane < 8 * kMatrices, row_offset);
  const auto* rows = machine::exchange({row.word[0], row.word[1], row.word[2], row.word[3]});
  for (int i = 0; i < kMatrices; ++i) words[i] = rows[8 * i + lane / 4][lane % 4];
}

inline double dot(TensorFloat, u32 a, u32 b) {
  return double(as_float(a & kTf32Mask)) * as_float(b & kTf32Mask);
}

inline double dot(Half, u32 a, u32 b) {
  return double(half_to_float(a)) * half_to_float(b) +
         double(half_to_float(a >> 16)) * half_to_float(b >> 16);
}

inline double dot(BFloat16, u32 a, u32 b) {
  return double(as_float(a << 16)) * as_float(b << 16) +
         double(as_float(a & 0xffff0000)) * as_float(b & 0xffff0000);
}

template <class Operand>
__attribute__((noinline)) void multiply_tiles(Operand, float (&sums)[4], const u32 (&a)[4],
                                              u32 b_low, u32 b_high) {
  const auto* lanes = machine::exchange({a[0], a[1], a[2], a[3], b_low, b_high});
  const int lane = threadIdx.x % kWarpSize;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4, lower_half = i / 2, col = lane % 4 * 2 + i % 2;
    double sum = sums[i];
    for (int word = 0; word < 8; ++word) {
      sum += dot(Operand{}, lanes[row * 4 + word % 4][word / 4 * 2 + lower_half],
                 lanes[col * 4 + word % 4][4 + word / 4]);
    }
    sums[i] = float(sum);
  }
}

template <class Operand>
void multiply_tiles(Operand, float (&sums)[4], const u32 (&a)[2], u32 b) {
  multiply_tiles(Operand{}, sums, {a[0], a[1], 0, 0}, b, 0);
}

}  // namespace sepconv
