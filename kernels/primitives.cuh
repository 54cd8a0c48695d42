// Everything that only a GPU can do. The emulator replaces this one file with a host twin, so no
// other file may hold inline PTX or dereference a device pointer.
#pragma once

#include "types.cuh"

#define SEPCONV_DEVICE __device__ __forceinline__

#define SEPCONV_KERNEL_WITH(attributes, name, Kernel)                                              \
  extern "C" __global__ void attributes __launch_bounds__(Kernel::kMaxThreads, Kernel::kMinBlocks) \
      name(const __grid_constant__ sepconv::Arguments<Kernel::Tiling> arguments) {                 \
    Kernel::run(arguments.call, arguments.tiling);                                                 \
  }
#define SEPCONV_KERNEL(name, Kernel) SEPCONV_KERNEL_WITH(, name, Kernel)

// Each two neighbouring blocks run at the same time, and reach each other's shared memory.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define SEPCONV_PAIRED_KERNEL(name, Kernel) \
  SEPCONV_KERNEL_WITH(__cluster_dims__(2, 1, 1), name, Kernel)
#else
// An export must compile for older GPUs, but never launches the kernel on them.
#define SEPCONV_PAIRED_KERNEL SEPCONV_KERNEL
#endif

namespace sepconv {

// The same value, but the compiler can neither see through this call nor move it. Inside a loop,
// that keeps it from hoisting addresses and spilling registers to hold them; before a loop, from
// computing them again in each pass.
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

// Rounds to nearest. Ties go to even, as in cuDNN on Hopper and in bulk copies, on the GPUs that
// have an instruction for that. Needs sm_80.
SEPCONV_DEVICE float round_to_tf32(float value) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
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

// pack_pair() of the values clamped at zero, and at_most() on both halves. They need sm_80.
#define SEPCONV_DEFINE_PAIRS(Value, type)                                                   \
  SEPCONV_DEVICE u32 pack_rectified_pair(Value, float low, float high) {                    \
    u32 pair;                                                                               \
    asm("cvt.rn.relu." type ".f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));         \
    return pair;                                                                            \
  }                                                                                         \
  SEPCONV_DEVICE u32 pair_at_most(Value, u32 pair, float high) {                            \
    asm("min.NaN." type " %0, %0, %1;" : "+r"(pair) : "r"(pack_pair(Value{}, high, high))); \
    return pair;                                                                            \
  }
SEPCONV_DEFINE_PAIRS(Half, "f16x2")
SEPCONV_DEFINE_PAIRS(BFloat16, "bf16x2")
#undef SEPCONV_DEFINE_PAIRS

// Clamps to [0, 1] within the instruction before it. A NaN becomes 0.
SEPCONV_DEVICE float saturate(float x) { return __saturatef(x); }
SEPCONV_DEVICE double saturate(double x) { return fmin(fmax(x, 0.0), 1.0); }

// Flushing subnormals saves half the instructions. A subnormal exponential is lost beside the 1.
SEPCONV_DEVICE float logistic(float x) {
  constexpr float kLog2E = 1.4426950408889634f;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -kLog2E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1.0f + x));
  return x;
}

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

// Shared memory, addressed by byte offset.

extern __shared__ __align__(1024) char shared_bytes[];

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

// The same, but it writes zeros and reads nothing unless `wanted`.
template <int kBytes>
SEPCONV_DEVICE void copy_or_zero_async(bool wanted, int offset, const char* address) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes == kVectorBytes) {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
            shared_address(offset)),
        "l"(address), "r"(u32(wanted))
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}" ::"r"(
            shared_address(offset)),
        "l"(address), "r"(u32(wanted)), "n"(kBytes)
        : "memory");
  }
#else
  write_if(true, offset, read_or_zero<kBytes>(wanted, address));
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
SEPCONV_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Makes a group of the copies that this thread has started since its last group.
SEPCONV_DEVICE void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
SEPCONV_DEVICE void wait_for_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Teams of threads, and pairs of blocks (sm_90)

// A barrier for kThreads, in whole warps
template <int kThreads>
SEPCONV_DEVICE void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// A barrier for one block, or for both of a pair
template <int kBlocks>
SEPCONV_DEVICE void sync_blocks() {
  if constexpr (kBlocks == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}

// Whole warpgroups call these, to end up with kRegisters for each thread. They need sm_90a.
template <int kRegisters>
SEPCONV_DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SEPCONV_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Counters (sm_90), of 8 bytes in shared memory. A round ends when all threads that it expects have
// arrived and its bulk copies have landed. A thread that waits for it then sees what they wrote.

template <int kCounters>
SEPCONV_DEVICE void reset_counters(int first, int arrivals) {
#pragma unroll
  for (int i = 0; i < kCounters; ++i) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(first + 8 * i)),
                 "r"(arrivals));
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

SEPCONV_DEVICE void arrive(int counter) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(counter))
               : "memory");
}

// The thread goes on, and arrives when the copies that it has started have landed.
SEPCONV_DEVICE void arrive_after_copies(int counter) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(counter))
               : "memory");
}

template <int kBlocks>
SEPCONV_DEVICE void arrive_in_block(u32 block, int counter) {
  if constexpr (kBlocks == 1) {
    arrive(counter);
  } else {
    asm volatile(
        "{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(shared_address(counter)),
        "r"(block)
        : "memory");
  }
}

// `parity` is that of the round's number, counted from 0. Round -1 has always ended.
SEPCONV_DEVICE void wait_for_round(int counter, int parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra "
      "again;}" ::"r"(shared_address(counter)),
      "r"(parity)
      : "memory");
}

// Bulk copies (sm_90). One thread starts them, and then arrives at their counter.

// The driver's description of a tensor and of the box that one copy takes from it
struct alignas(64) TensorMap {
  char opaque[128];
};

// The box has `bytes` and starts at `corner`, innermost axis first. Outside the tensor it is zeros.
SEPCONV_DEVICE void copy_box_async(int counter, int offset, int bytes, const TensorMap& map,
                                   const int (&corner)[4]) {
  asm volatile(
      "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %2;"
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      " [%1], [%3, {%4, %5, %6, %7}], [%0];" ::"r"(shared_address(counter)),
      "r"(shared_address(offset)), "r"(bytes), "l"(&map), "r"(corner[0]), "r"(corner[1]),
      "r"(corner[2]), "r"(corner[3])
      : "memory");
}

// Both blocks of a pair call this alike. Only the `sender` reads the box, and both receive it.
SEPCONV_DEVICE void share_box_async(u32 sender, int counter, int offset, int bytes,
                                    const TensorMap& map, const int (&corner)[4]) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %8, 0;"
      "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %2;"
      "@p cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%1], [%3, {%4, %5, %6, %7}], [%0], %9;}" ::"r"(shared_address(counter)),
      "r"(shared_address(offset)), "r"(bytes), "l"(&map), "r"(corner[0]), "r"(corner[1]),
      "r"(corner[2]), "r"(corner[3]), "r"(u32(blockIdx.x % 2 == sender)), "h"(u16(0b11))
      : "memory");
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

// Four matrices of 16-bit values, each transposed.
SEPCONV_DEVICE void load_transposed_matrices(u32 (&words)[4], int row_offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row_offset))
               : "memory");
}

// sums (16 x 8) += a (16 rows of 8 words) * b (8 words by 8 columns), in PTX's fragment layout.
#define SEPCONV_DEFINE_MMA(Operand, instruction)                                                \
  SEPCONV_DEVICE void multiply_tiles(Operand, float* sums, const u32(&a)[4], u32 b_low,         \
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

// Warpgroup products (sm_90a). Four neighbouring warps must take part. They run in the background,
// from begin_group_products() to finish_group_products(), and their registers are off limits.

// Must come between a thread's writes of an operand and the barrier before a product reads it.
SEPCONV_DEVICE void publish_to_group_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving a use of these registers across a product's start or end.
template <int kCount>
SEPCONV_DEVICE void hold(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kCount>
SEPCONV_DEVICE void hold(u32 (&words)[kCount]) {
#pragma unroll
  for (u32& word : words) asm volatile("" : "+r"(word)::"memory");
}

SEPCONV_DEVICE void begin_group_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

SEPCONV_DEVICE void close_group_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

SEPCONV_DEVICE void finish_group_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// The wgmma descriptor of an operand that starts `offset` bytes into swizzled rows
SEPCONV_DEVICE u64 describe_swizzled(int rows, int offset) {
  constexpr u64 kEightRows = 8 * kSwizzledRowBytes / kVectorBytes, kSwizzle128 = 1;
  const u32 start = (shared_address(rows) / kVectorBytes & 0x3fff) + offset / kVectorBytes;
  return kSwizzle128 << 62 | kEightRows << 32 | start;
}

// Each warp does multiply_tiles() for kColumns columns, with four sums for every eight. The
// columns of b are swizzled rows in shared memory, and the first one's eight words are `offset`
// bytes into `rows`.
#define SEPCONV_8_SUMS(i)                                                                    \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define SEPCONV_FACTORS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_swizzled(rows, offset))
#define SEPCONV_DEFINE_WGMMA(Operand, types, scales)                                              \
  template <int kColumns>                                                                         \
  SEPCONV_DEVICE void multiply_in_group(Operand, float* sums, const u32(&a)[4], int rows,         \
                                        int offset) {                                             \
    if constexpr (kColumns == 16) {                                                               \
      asm volatile("wgmma.mma_async.sync.aligned.m64n16" types                                    \
                   " {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, " scales          \
                   : SEPCONV_8_SUMS(0)                                                            \
                   : SEPCONV_FACTORS);                                                            \
    } else if constexpr (kColumns == 32) {                                                        \
      asm volatile("wgmma.mma_async.sync.aligned.m64n32" types                                    \
                   " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"     \
                   " {%16, %17, %18, %19}, %20, " scales                                          \
                   : SEPCONV_8_SUMS(0), SEPCONV_8_SUMS(8)                                         \
                   : SEPCONV_FACTORS);                                                            \
    } else {                                                                                      \
      static_assert(kColumns == 64);                                                              \
      asm volatile("wgmma.mma_async.sync.aligned.m64n64" types                                    \
                   " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"      \
                   " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29,"       \
                   " %30, %31}, {%32, %33, %34, %35}, %36, " scales                               \
                   : SEPCONV_8_SUMS(0), SEPCONV_8_SUMS(8), SEPCONV_8_SUMS(16), SEPCONV_8_SUMS(24) \
                   : SEPCONV_FACTORS);                                                            \
    }                                                                                             \
  }
SEPCONV_DEFINE_WGMMA(TensorFloat, "k8.f32.tf32.tf32", "1, 1, 1;")
SEPCONV_DEFINE_WGMMA(Half, "k16.f32.f16.f16", "1, 1, 1, 0;")
SEPCONV_DEFINE_WGMMA(BFloat16, "k16.f32.bf16.bf16", "1, 1, 1, 0;")
#undef SEPCONV_DEFINE_WGMMA
#undef SEPCONV_FACTORS
#undef SEPCONV_8_SUMS

}  // namespace sepconv
