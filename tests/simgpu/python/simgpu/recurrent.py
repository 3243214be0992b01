"""Recurrent layers. cuDNN's are not simulated, so they take PyTorch's own path, with its fused cells."""

import torch

from .layers import aten, wide
from .routing import substitute

library = torch.library.Library("aten", "IMPL")


def biased(gates, bias):
    return wide(gates) if bias is None else wide(gates) + bias


@substitute("_thnn_fused_lstm_cell")
def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    enter, forget, new, leave = (biased(from_input, input_bias) + biased(from_hidden, hidden_bias)).chunk(
        4, 1
    )
    gates = enter, forget, new, leave = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    after = forget * cell + enter * new
    return tuple(t.to(cell.dtype).contiguous() for t in (leave * after.tanh(), after, torch.cat(gates, 1)))


@substitute("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(of_hidden, of_after, cell, after, gates, has_bias):
    if of_hidden is None and of_after is None:
        return None, None, None
    of_hidden, of_after = (0 if t is None else wide(t) for t in (of_hidden, of_after))
    enter, forget, new, leave = wide(gates).chunk(4, 1)
    squashed = wide(after).tanh()
    of_after = of_after + of_hidden * leave * (1 - squashed**2)
    parts = (
        of_after * new * enter * (1 - enter),
        of_after * cell * forget * (1 - forget),
        of_after * enter * (1 - new**2),
        of_hidden * squashed * leave * (1 - leave),
    )
    of_gates = torch.cat(parts, 1).to(cell.dtype)
    return of_gates, (of_after * forget).to(cell.dtype).contiguous(), of_gates.sum(0) if has_bias else None


@substitute("_thnn_fused_gru_cell")
def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    inputs, hiddens = biased(from_input, input_bias).chunk(3, 1), biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + reset * hiddens[2]).tanh()
    saved = torch.cat((reset, update, new, wide(hidden), hiddens[2]), 1)
    return (new + update * (hidden - new)).to(hidden.dtype).contiguous(), saved.to(hidden.dtype)


@substitute("_thnn_fused_gru_cell_backward")
def gru_cell_backward(gradient, saved, has_bias):
    reset, update, new, hidden, candidate = wide(saved).chunk(5, 1)
    of_update = gradient * (hidden - new) * update * (1 - update)
    of_new = gradient * (1 - update) * (1 - new**2)
    of_reset = of_new * candidate * reset * (1 - reset)
    of_gates = [torch.cat((of_reset, of_update, t), 1).to(saved.dtype) for t in (of_new, of_new * reset)]
    of_biases = (t.sum(0) if has_bias else None for t in of_gates)
    return *of_gates, (gradient * update).to(saved.dtype).contiguous(), *of_biases


def flatten_weights(weights, *description):
    """As with cuDNN, the weights become views of one buffer."""
    buffer = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return buffer


def without_cudnn(layer):
    def kernel(*arguments):
        enabled = torch._C._get_cudnn_enabled()
        torch._C._set_cudnn_enabled(False)
        try:
            with torch._C.DisableTorchFunction():
                return layer._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)
        finally:
            torch._C._set_cudnn_enabled(enabled)

    return kernel


def install():
    library.impl("_cudnn_rnn_flatten_weight", flatten_weights, "CUDA", allow_override=True)
    for layers in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
        for layer in (layers.input, layers.data):
            for key in ("AutogradCUDA", "CUDA"):
                library.impl(layer, without_cudnn(layer), key)
