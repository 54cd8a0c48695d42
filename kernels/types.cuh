// The scalar types every kernel uses. No CUDA or system header is needed to build them.
#pragma once

namespace sepconv {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct Half {
  u16 bits;
};

struct BFloat16 {
  u16 bits;
};

// The tensor cores' 19-bit float. It is held in a float, so this is only a tag.
struct TensorFloat {};

// What one memory access of kBytes carries, as it lies in registers.
template <int kBytes>
struct Bits {
  static_assert(kBytes == 2 || kBytes == 4 || kBytes == 8 || kBytes == 16);
  u32 word[(kBytes + 3) / 4];
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Choose = typename Choice<kFirst, First, Second>::Type;

// The type a stored value is computed in.
template <class Value>
using Sum = Choose<sizeof(Value) == 2, float, Value>;

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;

// The layout that warpgroup products read. Rows are 128 bytes, and a row's vectors are shuffled by
// its number, so that the same vector of eight rows lies in eight different banks.
constexpr int kSwizzledRowBytes = 128;

__device__ constexpr int swizzled(int offset) { return offset ^ (offset >> 7 & 7) * kVectorBytes; }

// Float bits to bfloat16 bits, ties to even, for processors with no instruction for it.
__device__ constexpr u32 round_to_bfloat16(u32 bits) {
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace sepconv
