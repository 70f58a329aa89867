"""Builds a torch extension with nvcc, and calls its operator on two streams."""

import torch
from saving import save
from torch.utils.cpp_extension import load_inline

# These headers take a fraction of the time of torch/extension.h.
OPERATOR = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

int launch(const float* x, float* y, float factor, int n, void* stream);

void axpy(const at::Tensor& x, at::Tensor y, double factor, int64_t stream) {
    int error = launch(x.data_ptr<float>(), y.data_ptr<float>(), factor, y.numel(), (void*)stream);
    TORCH_CHECK(!error, "the launch failed with CUDA error ", error);
}

TORCH_LIBRARY(own, library) {
    library.def("axpy(Tensor x, Tensor(a!) y, float factor, int stream) -> ()", axpy);
}
"""
KERNEL = """
__global__ void axpy_kernel(const float* x, float* y, float factor, int n) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < n) y[index] += factor * x[index];
}

int launch(const float* x, float* y, float factor, int n, void* stream) {
    axpy_kernel<<<(n + 255) / 256, 256, 0, (cudaStream_t)stream>>>(x, y, factor, n);
    return cudaGetLastError();
}
"""

torch.cuda.init()
load_inline("own", OPERATOR, KERNEL, is_python_module=False, no_implicit_headers=True)
torch.manual_seed(0)
outputs = {}
for name, stream in {"default": torch.cuda.default_stream(), "side": torch.cuda.Stream()}.items():
    with torch.cuda.stream(stream):
        x, y = torch.randn(1000, device="cuda"), torch.randn(1000, device="cuda")
        torch.ops.own.axpy(x, y, 3.0, stream.cuda_stream)
        outputs[name] = y
torch.cuda.synchronize()

save(outputs)
