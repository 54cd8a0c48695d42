"""For separable.py: a load_inline file as most are written. It takes about 40 s to build."""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

DECLARATION = """
torch::Tensor grouped_conv2d_cuda(torch::Tensor x, torch::Tensor weight,
    std::optional<torch::Tensor> bias, int64_t stride, int64_t padding, int64_t dilation)
"""
SOURCE = f"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

struct Sizes {{
  int channels, height, width, outputs, rows, cols, group, k, stride, padding, dilation;
}};

__global__ void grouped(const float* x, const float* weight, const float* bias, float* y,
                        Sizes s, int64_t total) {{
  int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i >= total) return;
  int col = i % s.cols, row = i / s.cols % s.rows;
  int64_t plane = i / s.cols / s.rows;
  int output = plane % s.outputs;
  x += (plane / s.outputs * s.channels + (s.group == s.channels ? 0 : output)) * s.height * s.width;
  float sum = bias ? bias[output] : 0;
  for (int c = 0; c < s.group; ++c)
    for (int tap = 0; tap < s.k * s.k; ++tap) {{
      int h = row * s.stride - s.padding + tap / s.k * s.dilation;
      int w = col * s.stride - s.padding + tap % s.k * s.dilation;
      if (h < 0 || h >= s.height || w < 0 || w >= s.width) continue;
      sum += x[(int64_t(c) * s.height + h) * s.width + w] *
             weight[(output * s.group + c) * s.k * s.k + tap];
    }}
  y[i] = sum;
}}

{DECLARATION} {{
  TORCH_CHECK(x.is_cuda(), "x must be a CUDA tensor");
  TORCH_CHECK(weight.size(2) <= 9, "filters are limited to 9x9, but got ", weight.size(2));
  x = x.contiguous();
  int k = weight.size(2);
  auto outputs = [&](int64_t n) {{
    return int((n + 2 * padding - dilation * (k - 1) - 1) / stride + 1);
  }};
  Sizes s{{int(x.size(1)), int(x.size(2)), int(x.size(3)), int(weight.size(0)), outputs(x.size(2)),
          outputs(x.size(3)), int(weight.size(1)), k, int(stride), int(padding), int(dilation)}};
  auto y = torch::empty({{x.size(0), s.outputs, s.rows, s.cols}}, x.options());
  grouped<<<(y.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), weight.data_ptr<float>(), bias ? bias->data_ptr<float>() : nullptr,
      y.data_ptr<float>(), s, y.numel());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}}
"""
extension = load_inline(
    "sepconv_test_separable", f"{DECLARATION};", SOURCE, functions=["grouped_conv2d_cuda"]
)


class ModelNew(nn.Module):
    def __init__(
        self, in_channels, out_channels, kernel_size, stride=1, padding=0, dilation=1, bias=False
    ):
        super().__init__()
        self.geometry = (stride, padding, dilation)
        self.first = nn.Conv2d(
            in_channels, in_channels, kernel_size, groups=in_channels, bias=bias
        ).cuda()
        self.second = nn.Conv2d(in_channels, out_channels, 1, bias=bias).cuda()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = extension.grouped_conv2d_cuda(
            x.cuda(), self.first.weight, self.first.bias, *self.geometry
        )
        return extension.grouped_conv2d_cuda(x, self.second.weight, self.second.bias, 1, 0, 1)
