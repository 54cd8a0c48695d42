// Everything that only a GPU can do. The emulator replaces this one file with a host twin, so no
// other file may hold inline PTX or dereference a device pointer.
#pragma once

#include "types.cuh"

#define SEPCONV_DEVICE __device__ __forceinline__

#define SEPCONV_KERNEL(name, Kernel)                                                    \
  extern "C" __global__ void __launch_bounds__(Kernel::kMaxThreads, Kernel::kMinBlocks) \
      name(const __grid_constant__ sepconv::Arguments<Kernel::Tiling> arguments) {      \
    Kernel::run(arguments.call, arguments.tiling);                                      \
  }

namespace sepconv {

// The same value, but computed where it is written, as is what follows from it. The compiler would
// otherwise move addresses out of a long loop and spill registers to hold them, or into a short
// one.
template <class Word>
SEPCONV_DEVICE Word pinned(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The same address, with its arithmetic hidden, so that constant offsets from it stay immediates.
SEPCONV_DEVICE char* opaque(char* address) {
  asm("" : "+l"(address));
  return address;
}

SEPCONV_DEVICE int opaque(int offset) {
  asm("" : "+r"(offset));
  return offset;
}

// Numbers

SEPCONV_DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
SEPCONV_DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
SEPCONV_DEVICE double as_double(u64 bits) { return __longlong_as_double(bits); }
SEPCONV_DEVICE u64 as_bits(double value) { return __double_as_longlong(value); }

// Nibble i of the selector names byte i of the result, among the eight of `low` and `high`.
SEPCONV_DEVICE u32 select_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

SEPCONV_DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two floats to nearest even and packs them into one word.
SEPCONV_DEVICE u32 pack_pair(Half, float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(word)
      : "f"(low), "f"(high));
#endif
  return word;
}

SEPCONV_DEVICE u32 pack_pair(BFloat16, float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
  return word;
#else
  return round_to_bfloat16(as_bits(low)) | round_to_bfloat16(as_bits(high)) << 16;
#endif
}

// Rounds to nearest, ties away from zero, as cuDNN does. Needs sm_80.
SEPCONV_DEVICE float round_to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return as_float(bits);
}

// Unlike fmax and fmin, these keep a NaN.
template <class Real>
SEPCONV_DEVICE Real at_least(Real x, Real low) {
  return x < low ? low : x;
}

template <class Real>
SEPCONV_DEVICE Real at_most(Real x, Real high) {
  return x > high ? high : x;
}

#if __CUDA_ARCH__ >= 800
SEPCONV_DEVICE float at_least(float x, float low) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
  return x;
}

SEPCONV_DEVICE float at_most(float x, float high) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
  return x;
}
#endif

SEPCONV_DEVICE float logistic(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
SEPCONV_DEVICE double logistic(double x) { return 1.0 / (1.0 + exp(-x)); }
SEPCONV_DEVICE float error_function(float x) { return erff(x); }
SEPCONV_DEVICE double error_function(double x) { return erf(x); }

// Global memory. Inputs never change during a launch, so reads take the read-only path.

template <int kBytes>
using Native =
    Choose<kBytes == 2, u16, Choose<kBytes == 4, u32, Choose<kBytes == 8, uint2, uint4>>>;

SEPCONV_DEVICE Bits<2> from_native(u16 bits) { return {{bits}}; }
SEPCONV_DEVICE Bits<4> from_native(u32 bits) { return {{bits}}; }
SEPCONV_DEVICE Bits<8> from_native(uint2 bits) { return {{bits.x, bits.y}}; }
SEPCONV_DEVICE Bits<16> from_native(uint4 bits) { return {{bits.x, bits.y, bits.z, bits.w}}; }
SEPCONV_DEVICE u16 to_native(Bits<2> bits) { return bits.word[0]; }
SEPCONV_DEVICE u32 to_native(Bits<4> bits) { return bits.word[0]; }
SEPCONV_DEVICE uint2 to_native(Bits<8> bits) { return {bits.word[0], bits.word[1]}; }
SEPCONV_DEVICE uint4 to_native(Bits<16> bits) {
  return {bits.word[0], bits.word[1], bits.word[2], bits.word[3]};
}

template <int kBytes>
SEPCONV_DEVICE Bits<kBytes> read(const char* address) {
  return from_native(__ldg(reinterpret_cast<const Native<kBytes>*>(address)));
}

// A predicated load, because the compiler does not batch loads across the branch of an `if`.
template <int kBytes>
SEPCONV_DEVICE Bits<kBytes> read_or_zero(bool wanted, const char* address) {
  Bits<kBytes> bits = {};
  u32* word = bits.word;
  if constexpr (kBytes == 2) {
    asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u16 %0, [%1];}"
        : "+r"(word[0])
        : "l"(address), "r"(u32(wanted)));
  } else if constexpr (kBytes == 4) {
    asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u32 %0, [%1];}"
        : "+r"(word[0])
        : "l"(address), "r"(u32(wanted)));
  } else if constexpr (kBytes == 8) {
    asm("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%2];}"
        : "+r"(word[0]), "+r"(word[1])
        : "l"(address), "r"(u32(wanted)));
  } else {
    asm("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
        : "l"(address), "r"(u32(wanted)));
  }
  return bits;
}

// Predicated too: a branch around each store would cut the arithmetic into short dependent pieces.
template <int kBytes>
SEPCONV_DEVICE void write_if(bool wanted, char* address, Bits<kBytes> bits) {
  const u32* word = bits.word;
  if constexpr (kBytes == 2) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.u16 [%0], %2;}" ::"l"(address),
                 "r"(u32(wanted)), "r"(word[0]));
  } else if constexpr (kBytes == 4) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.u32 [%0], %2;}" ::"l"(address),
                 "r"(u32(wanted)), "r"(word[0]));
  } else if constexpr (kBytes == 8) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.v2.u32 [%0], {%2, %3};}" ::"l"(address),
        "r"(u32(wanted)), "r"(word[0]), "r"(word[1]));
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.v4.u32 [%0], {%2, %3, %4, %5};}" ::"l"(
            address),
        "r"(u32(wanted)), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]));
  }
}

// Asks for the address to be brought into the L2 cache.
SEPCONV_DEVICE void prefetch_if(bool wanted, const char* address) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address),
               "r"(u32(wanted)));
}

// Shared memory, addressed by byte offset.

extern __shared__ __align__(16) char shared_bytes[];

template <int kBytes>
SEPCONV_DEVICE Bits<kBytes> read(int offset) {
  return from_native(*reinterpret_cast<const Native<kBytes>*>(shared_bytes + offset));
}

template <int kBytes>
SEPCONV_DEVICE Bits<kBytes> read_or_zero(bool wanted, int offset) {
  return wanted ? read<kBytes>(offset) : Bits<kBytes>{};
}

template <int kBytes>
SEPCONV_DEVICE void write_if(bool wanted, int offset, Bits<kBytes> bits) {
  if (wanted) *reinterpret_cast<Native<kBytes>*>(shared_bytes + offset) = to_native(bits);
}

SEPCONV_DEVICE u32 shared_address(int offset) {
  return u32(__cvta_generic_to_shared(shared_bytes)) + offset;
}

// Starts a copy of 4, 8 or 16 bytes from global to shared memory.
template <int kBytes = kVectorBytes>
SEPCONV_DEVICE void copy_async(int offset, const char* address) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes == kVectorBytes) {  // only this size can bypass the L1 cache
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(offset)),
                 "l"(address)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(offset)),
                 "l"(address), "n"(kBytes)
                 : "memory");
  }
#else
  write_if(true, offset, read<kBytes>(address));
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
SEPCONV_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Tensor cores (sm_80). Every lane of the warp must take part.

// Lanes 8i to 8i + 7 name the 16-byte rows of matrix i; lane l receives word l % 4 of row l / 4.
SEPCONV_DEVICE void load_matrices(u32 (&words)[4], int row_offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row_offset))
               : "memory");
}

// The same for two matrices, which lanes 0 to 15 name.
SEPCONV_DEVICE void load_matrices(u32 (&words)[2], int row_offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(shared_address(row_offset))
               : "memory");
}

// sums (16 x 8) += a (16 rows of 8 words) * b (8 words by 8 columns), in PTX's fragment layout.
#define SEPCONV_DEFINE_MMA(Operand, instruction)                                                \
  SEPCONV_DEVICE void multiply_tiles(Operand, float (&sums)[4], const u32(&a)[4], u32 b_low,    \
                                     u32 b_high) {                                              \
    asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));        \
  }
SEPCONV_DEFINE_MMA(TensorFloat, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")
SEPCONV_DEFINE_MMA(Half, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
SEPCONV_DEFINE_MMA(BFloat16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
#undef SEPCONV_DEFINE_MMA

// The same with a sum over 4 words.
#define SEPCONV_DEFINE_MMA(Operand, instruction)                                           \
  SEPCONV_DEVICE void multiply_tiles(Operand, float (&sums)[4], const u32(&a)[2], u32 b) { \
    asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"        \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])              \
                 : "r"(a[0]), "r"(a[1]), "r"(b));                                          \
  }
SEPCONV_DEFINE_MMA(Half, "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32")
SEPCONV_DEFINE_MMA(BFloat16, "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32")
#undef SEPCONV_DEFINE_MMA

}  // namespace sepconv
