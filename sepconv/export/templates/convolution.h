// What the PyTorch binding tells the launch code about a call that it has validated.
#pragma once

#include <array>
#include <cstdint>

namespace sepconv {

using Pair = std::array<int64_t, 2>;   // height, width
using Shape = std::array<int64_t, 4>;  // as PyTorch orders it, whatever the layout

enum class Type { kFloat32, kFloat16, kBFloat16, kFloat64 };

// An absent tensor is all zeros, and a bias has ones after its first axis.
struct View {
  Shape shape, strides;
  char* data;
};

struct Layer {
  View weight, bias;
  Pair stride, padding, dilation;  // the padding of the top and the left
};

// A depthwise layer, a product (a pointwise layer, or any other), or one after the other
struct Convolution {
  Type type;
  bool allows_tf32;
  View input, output;
  Layer depthwise, product;
};

// These launch on the current device, and return the kernel's name.

// It launches nothing, and returns null, unless a kernel was built for exactly this call.
const char* launch_tuned(const Convolution& call, void* stream);

// For a single layer
const char* launch_general(const Convolution& call, void* stream);

}  // namespace sepconv
