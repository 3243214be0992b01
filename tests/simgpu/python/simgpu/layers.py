"""Operators that only CUDA has, or whose results there differ from the CPU's in dtype or shape."""

import torch

from .routing import substitute

aten = torch.ops.aten


def wide(tensor):
    """In the dtype that CUDA kernels accumulate in."""
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def narrowed(tensors, likes):
    return tuple(
        t if t is None or like is None else t.to(like.dtype) for t, like in zip(tensors, likes, strict=True)
    )


def require_dtype(tensor, *others):
    for other in others:
        if other is not None and other.dtype != tensor.dtype:
            raise RuntimeError(f"expected scalar type {tensor.dtype} but found {other.dtype}")


def softmax(name):
    @substitute(name)
    def forward(self, dim, half_to_float):
        return getattr(aten, name)(self.float() if half_to_float else self, dim, False)

    @substitute(f"{name}_backward_data")
    def backward(gradient, output, dim, dtype):
        return getattr(aten, f"{name}_backward_data")(gradient, output, dim, gradient.dtype).to(dtype)


softmax("_softmax")
softmax("_log_softmax")


@substitute("log_sigmoid_forward")
def log_sigmoid(self):
    return aten.log_sigmoid_forward(self)[0], self.new_empty(0)


@substitute("log_sigmoid_backward")
def log_sigmoid_backward(gradient, self, buffer):
    return aten.log_sigmoid_backward(gradient, self, aten.log_sigmoid_forward(self)[1])


@substitute("native_layer_norm")
def layer_norm(self, shape, weight, bias, eps):
    require_dtype(self, weight, bias)
    return narrowed(
        aten.native_layer_norm(wide(self), shape, wide(weight), wide(bias), eps), (self, None, None)
    )


@substitute("native_layer_norm_backward")
def layer_norm_backward(gradient, self, shape, mean, rstd, weight, bias, wanted):
    require_dtype(self, gradient, weight, bias)
    arguments = wide(gradient), wide(self), shape, mean, rstd, wide(weight), wide(bias), wanted
    return narrowed(aten.native_layer_norm_backward(*arguments), (self, weight, bias))


@substitute("_fused_rms_norm")
def rms_norm(self, shape, weight, eps):
    require_dtype(self, weight)
    x = wide(self).contiguous()
    squares = x.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    rstd = (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(self.dtype), rstd


@substitute("_fused_rms_norm_backward")
def rms_norm_backward(gradient, self, shape, rstd, weight, wanted):
    normed, gradient = wide(self).contiguous() * rstd, wide(gradient).contiguous()
    weighted = gradient * (1 if weight is None else weight)
    along = (weighted * normed).mean(tuple(range(-len(shape), 0)), keepdim=True)
    of_input = (weighted - normed * along) * rstd if wanted[0] else None
    of_weight = (gradient * normed).sum_to_size(shape) if wanted[1] and weight is not None else None
    return narrowed((of_input, of_weight), (self, weight))


@substitute("native_batch_norm")
def batch_norm(self, weight, bias, running_mean, running_var, training, momentum, eps):
    running = wide(running_mean), wide(running_var)
    out, *saved = aten.native_batch_norm(
        wide(self), wide(weight), wide(bias), *running, training, momentum, eps
    )
    if not training:
        saved = running[0].clone(), (running[1] + eps).rsqrt()
    elif running_mean is not None:
        running_mean.copy_(running[0])
        running_var.copy_(running[1])
    return out.to(self.dtype), *saved


@substitute("native_batch_norm_backward")
def batch_norm_backward(
    gradient, self, weight, running_mean, running_var, mean, invstd, training, eps, wanted
):
    if mean is None or invstd is None:
        raise RuntimeError("save_mean and save_invstd should always be defined")
    tensors = map(wide, (gradient, self, weight, running_mean, running_var, mean, invstd))
    return narrowed(aten.native_batch_norm_backward(*tensors, training, eps, wanted), (self, weight, weight))


@substitute("batch_norm_update_stats")
def batch_norm_update_stats(self, running_mean, running_var, momentum):
    running = wide(running_mean), wide(running_var)
    statistics = aten.batch_norm_update_stats(wide(self), *running, momentum)
    if running_mean is not None:
        running_mean.copy_(running[0])
        running_var.copy_(running[1])
    return statistics


@substitute("cudnn_batch_norm")
def cudnn_batch_norm(self, weight, bias, running_mean, running_var, training, momentum, eps):
    out, *saved = batch_norm(self, weight, bias, running_mean, running_var, training, momentum, eps)
    return out, *(t if training else weight.new_empty(0) for t in saved), self.new_empty(0, dtype=torch.uint8)


@substitute("cudnn_batch_norm_backward")
def cudnn_batch_norm_backward(self, gradient, weight, running_mean, running_var, mean, invstd, eps, reserve):
    return batch_norm_backward(
        gradient, self, weight, running_mean, running_var, mean, invstd, True, eps, [True] * 3
    )


@substitute("cudnn_grid_sampler")
def grid_sampler(self, grid):
    return aten.grid_sampler_2d(self, grid, 0, 0, True)


@substitute("cudnn_grid_sampler_backward")
def grid_sampler_backward(self, grid, gradient):
    return aten.grid_sampler_2d_backward(gradient, self, grid, 0, 0, True, [True, True])


@substitute("histc")
def histc(self, bins=100, min=0, max=0):
    return aten.histc(self.double(), bins, min, max).to(self.dtype)
