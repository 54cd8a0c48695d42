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
    return x * (activate<Activation::kRelu6>(x + 3) * Real(1.0 / 6));
  } else if constexpr (kActivation == Activation::kSilu) {
    return x * logistic(x);
  } else if constexpr (kActivation == Activation::kGelu) {
    constexpr Real kRootOfHalf = 0.70710678118654752440;
    return x * Real(0.5) * (1 + error_function(x * kRootOfHalf));
  } else {
    return x;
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
