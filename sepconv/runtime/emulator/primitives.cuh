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
#define SEPCONV_PAIRED_KERNEL SEPCONV_KERNEL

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

inline u32 round_to_even_tf32(u32 bits) {
  const bool is_nan = as_float(bits) != as_float(bits);
  return (is_nan ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & kTf32Mask;
}

inline float round_to_tf32(float value) { return as_float(round_to_even_tf32(as_bits(value))); }

template <class Real>
Real at_least(Real x, Real low) {
  return x < low ? low : x;
}

template <class Real>
Real at_most(Real x, Real high) {
  return x > high ? high : x;
}

inline float low_half(Half, u32 pair) { return half_to_float(pair); }
inline float low_half(BFloat16, u32 pair) { return as_float(pair << 16); }

template <class Value>
u32 pack_rectified_pair(Value type, float low, float high) {
  return pack_pair(type, at_least(low, 0.0f), at_least(high, 0.0f));
}

template <class Value>
u32 pair_at_most(Value type, u32 pair, float high) {
  return pack_pair(type, at_most(low_half(type, pair), high),
                   at_most(low_half(type, pair >> 16), high));
}

template <class Real>
Real saturate(Real x) {
  return x > 0 ? at_most(x, Real(1)) : 0;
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

template <int kBytes = kVectorBytes>
void copy_async(int offset, const char* address) {
  machine::copy_async(offset, address, kBytes);
}

template <int kBytes>
void copy_or_zero_async(bool wanted, int offset, const char* address) {
  machine::copy_async(offset, wanted ? address : nullptr, kBytes);
}

using machine::close_copy_group;

template <int kPending>
void wait_for_copy_groups() {
  machine::wait_for_copy_groups(kPending);
}

inline void wait_for_copies() {
  close_copy_group();
  wait_for_copy_groups<0>();
}

// Teams, pairs and counters. Blocks run one at a time, so each plays its partner's part too.

template <int kThreads>
void sync_threads(int barrier) {
  machine::team_barrier(barrier, kThreads);
}

template <int kBlocks>
void sync_blocks() {
  machine::barrier();
}

template <int kRegisters>
void give_registers() {}

template <int kRegisters>
void take_registers() {}

template <int kCounters>
void reset_counters(int first, int arrivals) {
  for (int i = 0; i < kCounters; ++i) machine::reset_counter(first + 8 * i, arrivals);
}

using machine::arrive;
using machine::wait_for_round;

inline void arrive_after_copies(int counter) {
  machine::hand_copies_to(counter);
  arrive(counter);
}

template <int kBlocks>
void arrive_in_block(u32, int counter) {
  arrive(counter);
}

// Bulk copies

// Mirrors _TENSOR_MAP in backend.py. Strides are in bytes.
struct alignas(64) TensorMap {
  const char* data;
  i64 element_bytes, rounds_to_tf32, is_swizzled, sizes[4], strides[4];
  int box[4];
};

__attribute__((noinline)) inline void copy_box_async(int counter, int offset, int bytes,
                                                     const TensorMap& map, const int (&corner)[4]) {
  const int size = map.element_bytes;
  if (bytes != map.box[0] * map.box[1] * map.box[2] * map.box[3] * size) {
    machine::fault("a bulk copy's size is not that of its box");
  }
  const int row_bytes = map.box[0] * size;
  if (map.is_swizzled ? row_bytes != kSwizzledRowBytes : row_bytes % kVectorBytes != 0) {
    machine::fault("a bulk copy's rows are %d bytes", row_bytes);
  }
  if (offset % (kSwizzledRowBytes * (map.is_swizzled ? 8 : 1)) || corner[0] * size % kVectorBytes) {
    machine::fault("misaligned bulk copy");
  }
  for (int at = 0; at < bytes; at += kVectorBytes) {
    const char* address = map.data;
    int inside = kVectorBytes;
    for (int axis = 0, rest = at / size; axis < 4; rest /= map.box[axis++]) {
      const i64 index = i64(corner[axis]) + rest % map.box[axis], left = map.sizes[axis] - index;
      address += index * map.strides[axis];
      if (axis == 0 && left * size < inside) inside = left * size;
      if (index < 0 || left <= 0) inside = 0;
    }
    Bits<kVectorBytes> piece = {};
    for (int i = 0; i < inside; i += size)
      machine::read_global(address + i, (char*)&piece + i, size);
    for (u32& word : piece.word) word = map.rounds_to_tf32 ? round_to_even_tf32(word) : word;
    machine::copy_in_bulk(counter, map.is_swizzled ? swizzled(offset + at) : offset + at, &piece);
  }
}

inline void share_box_async(u32, int counter, int offset, int bytes, const TensorMap& map,
                            const int (&corner)[4]) {
  copy_box_async(counter, offset, bytes, map, corner);
}

// Tensor cores

template <int kMatrices>
__attribute__((noinline)) void load_matrices(u32 (&words)[kMatrices], int row_offset) {
  const int lane = threadIdx.x % kWarpSize;
  const auto row = read_or_zero<kVectorBytes>(lane < 8 * kMatrices, row_offset);
  const auto* rows = machine::exchange({row.word[0], row.word[1], row.word[2], row.word[3]});
  for (int i = 0; i < kMatrices; ++i) words[i] = rows[8 * i + lane / 4][lane % 4];
}

__attribute__((noinline)) inline void load_transposed_matrices(u32 (&words)[4], int row_offset) {
  const int lane = threadIdx.x % kWarpSize, col = lane / 4;
  const auto row = read<kVectorBytes>(row_offset);
  const auto* rows = machine::exchange({row.word[0], row.word[1], row.word[2], row.word[3]});
  for (int i = 0; i < 4; ++i) {
    const auto* pair = &rows[8 * i + lane % 4 * 2];
    words[i] = select_bytes(pair[0][col / 2], pair[1][col / 2], col % 2 ? 0x7632 : 0x5410);
  }
}

inline double dot(TensorFloat, u32 a, u32 b) {
  return double(as_float(a & kTf32Mask)) * as_float(b & kTf32Mask);
}

template <class Value>
double dot(Value type, u32 a, u32 b) {
  return double(low_half(type, a)) * low_half(type, b) +
         double(low_half(type, a >> 16)) * low_half(type, b >> 16);
}

// Adds this lane's four sums of a tile. The lanes' first four words are a.
template <class Operand, class Column>
void add_products(float* sums, const machine::LaneWords* lanes, Column column) {
  const int lane = threadIdx.x % kWarpSize;
  for (int side = 0; side < 2; ++side) {
    u32 b[8];
    column(lane % 4 * 2 + side, b);
    for (int lower_half = 0; lower_half < 2; ++lower_half) {
      double sum = sums[2 * lower_half + side];
      for (int word = 0; word < 8; ++word) {
        sum += dot(Operand{}, lanes[lane / 4 * 4 + word % 4][word / 4 * 2 + lower_half], b[word]);
      }
      sums[2 * lower_half + side] = float(sum);
    }
  }
}

template <class Operand>
__attribute__((noinline)) void multiply_tiles(Operand, float* sums, const u32 (&a)[4], u32 b_low,
                                              u32 b_high) {
  const auto* lanes = machine::exchange({a[0], a[1], a[2], a[3], b_low, b_high});
  add_products<Operand>(sums, lanes, [&](int col, u32* b) {
    for (int word = 0; word < 8; ++word) b[word] = lanes[col * 4 + word % 4][4 + word / 4];
  });
}

template <class Operand>
void multiply_tiles(Operand, float (&sums)[4], const u32 (&a)[2], u32 b) {
  multiply_tiles(Operand{}, sums, {a[0], a[1], 0, 0}, b, 0);
}

// Warpgroup products. Here they are over at once, so only a GPU shows a missing fence or wait.

inline void publish_to_group_products() {}
inline void begin_group_products() {}
inline void close_group_products() {}
inline void finish_group_products() {}

template <class Registers>
void hold(Registers&) {}

template <int kColumns, class Operand>
__attribute__((noinline)) void multiply_in_group(Operand, float* sums, const u32 (&a)[4], int rows,
                                                 int offset) {
  offset += rows;
  if (offset % (8 * kSwizzledRowBytes) >= kSwizzledRowBytes) {
    machine::fault("a warpgroup product's rows start within a group of eight");
  }
  const auto* lanes = machine::exchange({a[0], a[1], a[2], a[3]});
  for (int first = 0; first < kColumns; first += 8) {
    add_products<Operand>(sums + first / 2, lanes, [&](int col, u32* b) {
      for (int word = 0; word < 8; word += 4) {
        const int at = offset + (first + col) * kSwizzledRowBytes + word * 4;
        machine::read_shared(swizzled(at), b + word, kVectorBytes);
      }
    });
  }
}

}  // namespace sepconv
