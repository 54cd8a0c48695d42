// What follows a sum in every kernel: activation(sum + bias + residual).
#pragma once

#include "call.cuh"

namespace sepconv {

enum class Activation { kNone, kRelu, kRelu6, kHardswish, kSilu, kGelu };

template <Activation kActivation, class Real>
SEPCONV_DEVICE Real activate(Real x) {
  if constexpr (kActivation == Activation::kRelu) {
    return at_least(x, Real(0));
  } else if constexpr (kActivation == Activation::kRelu6) {
    return at_most(at_least(x, Real(0)), Real(6));
  } else if constexpr (kActivation == Activation::kHardswish) {
    return x * saturate(x * Real(1.0 / 6) + Real(0.5));
  } else if constexpr (kActivation == Activation::kSilu) {
    return x * logistic(x);
  } else if constexpr (kActivation == Activation::kGelu) {
    constexpr Real kRootOfHalf = 0.70710678118654752440;
    return x * Real(0.5) * (1 + error_function(x * kRootOfHalf));
  } else {
    return x;
  }
}

// Activates kCount sums and rounds them to Value. A clamp commutes with rounding, so it may take
// 16-bit values in pairs.
template <class Config, Activation kActivation, int kCount>
SEPCONV_DEVICE auto activate_and_pack(const float* sums) {
  using Value = typename Config::Value;
  constexpr bool kClampsPairs =
      Config::kTensorCores && sizeof(Value) == 2 &&
      (kActivation == Activation::kRelu || kActivation == Activation::kRelu6);
  if constexpr (kClampsPairs) {
    Bits<2 * kCount> bits;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const u32 pair = pack_rectified_pair(Value{}, sums[i], kCount > 1 ? sums[i + 1] : 0.0f);
      bits.word[i / 2] = kActivation == Activation::kRelu6 ? pair_at_most(Value{}, pair, 6) : pair;
    }
    return bits;
  } else {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = activate<kActivation>(sums[i]);
    return pack<Value, kCount>(values);
  }
}

// Finishes the sums of one channel.
template <class Value, bool kHasBias, Activation kActivation>
struct Epilogue {
  Sum<Value> bias = 0;

  SEPCONV_DEVICE Epilogue(char* biases, i64 offset) {
    if constexpr (kHasBias) bias = (Global<Value>{biases} + offset).load();
  }

  SEPCONV_DEVICE Sum<Value> operator()(Sum<Value> sum) const {
    return activate<kActivation>(kHasBias ? sum + bias : sum);
  }
};

template <class Config>
SEPCONV_DEVICE auto depthwise_epilogue(const Call& call, int channel) {
  return Epilogue<typename Config::Value, Config::kDepthwiseBias, Config::kDepthwiseActivation>(
      call.data.depthwise_bias, channel * call.strides.depthwise_bias);
}

template <class Config>
SEPCONV_DEVICE auto pointwise_epilogue(const Call& call, int channel) {
  return Epilogue<typename Config::Value, Config::kPointwiseBias, Config::kPointwiseActivation>(
      call.data.pointwise_bias, channel * call.strides.pointwise_bias);
}

template <class Config, class Real>
SEPCONV_DEVICE Real add_residual(const Call& call, Position at, Real sum, bool inside = true) {
  if constexpr (Config::kResidual) {
    const Global<typename Config::Value> residual{call.data.residual};
    sum += (residual + call.strides.residual.of(at)).load_or_zero(inside);
  }
  return sum;
}

// Both factors of a pointwise product are rounded to TF32 when nn.Conv2d would round them.
template <class Config, class Real>
SEPCONV_DEVICE Real pointwise_factor(Real value) {
  if constexpr (Config::kTf32) value = round_to_tf32(value);
  return value;
}

// Finishes and stores one pointwise output.
template <class Config, class Real>
SEPCONV_DEVICE void store_pointwise(const Call& call, Position at, Real sum) {
  const auto finish = pointwise_epilogue<Config>(call, at.channel);
  call.output<typename Config::Value>(at).store(finish(add_residual<Config>(call, at, sum)));
}

}  // namespace sepconv
