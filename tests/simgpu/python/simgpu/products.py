"""The matrix products and convolutions that only CUDA has."""

import torch

from .layers import aten, require_dtype, wide
from .routing import substitute


@substitute("mm.dtype", "bmm.dtype")
def product_in(left, right, dtype):
    return (wide(left) @ wide(right)).to(dtype)


@substitute("addmm.dtype_out")
def added_product_in(addend, left, right, dtype, *, beta=1, alpha=1, out):
    return out.copy_(torch.addmm(wide(addend), wide(left), wide(right), beta=beta, alpha=alpha))


@substitute("_scaled_mm")
def scaled_product(left, right, of_left, of_right, bias=None, of_result=None, dtype=None, fast=False):
    if left.stride(1) != 1 or right.stride(0) != 1:
        raise RuntimeError(
            "Only multiplication of row-major and column-major matrices is supported by cuBLASLt"
        )
    if left.size(1) != right.size(0) or right.size(0) % 16 or right.size(1) % 16:
        raise RuntimeError(f"mat2 shape {tuple(right.shape)} must fit mat1 and be divisible by 16")
    whole = of_left.numel() == of_right.numel() == 1
    by_rows = of_left.shape == (left.size(0), 1) and of_right.shape == (1, right.size(1))
    scales_fit = all(t.dtype == torch.float32 and t.is_contiguous() for t in (of_left, of_right))
    if not (scales_fit and (whole or by_rows)):
        raise RuntimeError(
            "Invalid scaling configuration: one float32 for each matrix, or each row and column"
        )
    result = left.float() @ right.float() * of_left * of_right
    return (result if bias is None else result + bias).to(dtype or left.dtype)


def convolve(self, weight, stride, padding, dilation, groups, output_padding=None):
    require_dtype(self, weight)
    transposed = output_padding is not None
    extra = output_padding or [0] * len(stride)
    return aten.convolution(self, weight, None, stride, padding, dilation, transposed, extra, groups)


@substitute("cudnn_convolution")
def convolution(self, weight, padding, stride, dilation, groups, *choices):
    return convolve(self, weight, stride, padding, dilation, groups)


@substitute("cudnn_convolution_transpose")
def convolution_transpose(self, weight, padding, output_padding, stride, dilation, groups, *choices):
    return convolve(self, weight, stride, padding, dilation, groups, output_padding)


@substitute("cudnn_convolution_add_relu")
def convolution_add_relu(self, weight, addend, alpha, bias, *geometry):
    result = convolve(self, weight, *geometry)
    if addend is not None:
        result.add_(addend, alpha=1 if alpha is None else alpha)
    if bias is not None:
        result.add_(bias.view(-1, *[1] * (self.dim() - 2)))
    return result.relu_()


@substitute("cudnn_convolution_relu")
def convolution_relu(self, weight, bias, *geometry):
    return convolution_add_relu(self, weight, None, None, bias, *geometry)
