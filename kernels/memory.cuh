// Typed pointers into global and shared memory. They convert to and from the type sums are kept
// in, and cannot be dereferenced: every access is a primitive, which the emulator checks.
#pragma once

#include "primitives.cuh"

namespace sepconv {

template <class Value, int kCount>
SEPCONV_DEVICE void unpack(Bits<sizeof(Value) * kCount> bits, Sum<Value>* values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kSame<Value, Half>) {
      values[i] = half_to_float(bits.word[i / 2] >> (i % 2 * 16));
    } else if constexpr (kSame<Value, BFloat16>) {
      values[i] = as_float(i % 2 ? bits.word[i / 2] & 0xffff0000 : bits.word[i / 2] << 16);
    } else if constexpr (kSame<Value, float>) {
      values[i] = as_float(bits.word[i]);
    } else if constexpr (kSame<Value, double>) {
      values[i] = as_double(bits.word[2 * i] | u64(bits.word[2 * i + 1]) << 32);
    } else {
      values[i] = bits.word[i];
    }
  }
}

template <class Value, int kCount>
SEPCONV_DEVICE Bits<sizeof(Value) * kCount> pack(const Sum<Value>* values) {
  Bits<sizeof(Value) * kCount> bits;
#pragma unroll
  for (int i = 0; i < int(sizeof(bits) / sizeof(u32)); ++i) {
    if constexpr (sizeof(Value) == 2) {
      bits.word[i] = pack_pair(Value{}, values[2 * i], kCount > 1 ? values[2 * i + 1] : 0.0f);
    } else if constexpr (kSame<Value, double>) {
      bits.word[i] = u32(as_bits(values[i / 2]) >> (i % 2 * 32));
    } else if constexpr (kSame<Value, float>) {
      bits.word[i] = as_bits(values[i]);
    } else {
      bits.word[i] = values[i];
    }
  }
  return bits;
}

template <class Value, class Address, class OffsetType>
struct Pointer {
  using Offset = OffsetType;
  static constexpr int kSize = sizeof(Value);

  Address address;

  SEPCONV_DEVICE Pointer operator+(Offset elements) const { return {address + elements * kSize}; }

  // For a pointer that several accesses lie a constant distance from
  SEPCONV_DEVICE Pointer base() const { return {opaque(address)}; }

  template <int kCount>
  SEPCONV_DEVICE void load(Sum<Value>* values) const {
    unpack<Value, kCount>(read<kSize * kCount>(address), values);
  }

  template <int kCount>
  SEPCONV_DEVICE void load_or_zero(bool wanted, Sum<Value>* values) const {
    unpack<Value, kCount>(read_or_zero<kSize * kCount>(wanted, address), values);
  }

  template <int kCount>
  SEPCONV_DEVICE void store(const Sum<Value>* values, bool wanted = true) const {
    write_if(wanted, address, pack<Value, kCount>(values));
  }

  SEPCONV_DEVICE Sum<Value> load() const {
    Sum<Value> value;
    load<1>(&value);
    return value;
  }

  SEPCONV_DEVICE Sum<Value> load_or_zero(bool wanted) const {
    Sum<Value> value;
    load_or_zero<1>(wanted, &value);
    return value;
  }

  SEPCONV_DEVICE void store(Sum<Value> value) const { store<1>(&value); }
};

template <class Value>
using Global = Pointer<Value, char*, i64>;

template <class Value>
using Shared = Pointer<Value, int, int>;

}  // namespace sepconv
