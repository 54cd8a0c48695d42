"""A right CUDA kernel for depthwise.py. Each cuda_ candidate beside it changes a piece of it.

It is called through ctypes and includes none of PyTorch's headers, so it builds in seconds.
"""

import ctypes

import torch
from _depthwise import Depthwise
from torch.utils.cpp_extension import load_inline

SOURCE = """
struct Axis { int size, outputs, taps, stride, padding, dilation; };

__global__ void depthwise(const float* x, const float* weight, const float* bias, float* y,
                          int channels, Axis rows, Axis cols, long total) {
  long i = blockIdx.x * long(blockDim.x) + threadIdx.x;
  if (i >= total) return;
  int col = i % cols.outputs, row = i / cols.outputs % rows.outputs;
  long plane = i / cols.outputs / rows.outputs;
  int channel = plane % channels;
  float sum = bias ? bias[channel] : 0;
  for (int r = 0; r < rows.taps; ++r)
    for (int c = 0; c < cols.taps; ++c) {
      int h = row * rows.stride - rows.padding + r * rows.dilation;
      int w = col * cols.stride - cols.padding + c * cols.dilation;
      if (h < 0 || h >= rows.size || w < 0 || w >= cols.size) continue;
      sum += x[(plane * rows.size + h) * cols.size + w] *
             weight[(channel * rows.taps + r) * cols.taps + c];
    }
  y[i] = sum;
}

extern "C" void launch(const float* x, const float* weight, const float* bias, float* y,
                       cudaStream_t stream, int batch, int channels, const Axis* axes) {
  long total = long(batch) * channels * axes[0].outputs * axes[1].outputs;
  int blocks = (total + 255) / 256;
  depthwise<<<blocks, 256, 0, stream>>>(x, weight, bias, y, channels, axes[0], axes[1], total);
}
"""


def model_with(name, right, wrong):
    assert SOURCE.count(right) == 1
    path = load_inline(
        f"sepconv_test_{name}",
        cpp_sources="",
        cuda_sources=SOURCE.replace(right, wrong),
        is_python_module=False,
        no_implicit_headers=True,
    )
    launch = ctypes.CDLL(path).launch

    class ModelNew(Depthwise):
        def forward(self, x):
            assert x.is_cuda
            assert x.dtype == torch.float32
            x, conv, axes = x.contiguous(), self.conv, []
            geometry = (x.shape[2:], conv.kernel_size, conv.stride, conv.padding, conv.dilation)
            for size, taps, stride, padding, dilation in zip(*geometry, strict=True):
                outputs = (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
                axes += [size, outputs, taps, stride, padding, dilation]
            y = x.new_empty(*x.shape[:2], axes[1], axes[7])
            pointers = [0 if it is None else it.data_ptr() for it in (x, conv.weight, conv.bias, y)]
            pointers.append(torch.cuda.current_stream().cuda_stream)
            launch(*map(ctypes.c_void_p, pointers), *x.shape[:2], (ctypes.c_int * 12)(*axes))
            return y

    return ModelNew
