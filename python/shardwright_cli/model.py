"""`shardwright profile model`. The plugin fits the readings and stores the profile."""

import json
import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from shardwright._core.ops import ops
from shardwright._model.blocks import find_blocks

from . import sources
from .messages import Document, Refusal, plugin_refusals
from .runner import Runner
from .stopwatch import add_times
from .trace import describe, trace


@contextmanager
def _shapes_only(subject: sources.Subject) -> Iterator[None]:
    """Tensors hold no data. Attention is fused as on a GPU, so the CPU's kernel must not see dropout or
    narrow values."""
    attention, rand = torch.nn.functional.scaled_dot_product_attention, torch.rand

    def keeping_layers(*size: Any, **options: Any) -> Any:
        # LayerDrop skips a layer if one random number is small. A constant can be read even here.
        return torch.tensor(1.0) if size in (([],), ((),)) and not options else rand(*size, **options)

    def fused(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        width = value.shape[-1]
        if width < query.shape[-1]:
            value = torch.nn.functional.pad(value, (0, query.shape[-1] - width))
        return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)[..., :width]

    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
    with (
        subject.without_values(),
        FakeTensorMode(allow_non_fake_inputs=True),
        patch("torch.nn.functional.scaled_dot_product_attention", fused),
        patch("torch.rand", keeping_layers),
    ):
        yield


def profile_subject(
    subject: sources.Subject, source: str, device: str, precision: str, samples: int
) -> Document:
    hollow = device == "none"
    blocks = find_blocks(subject.module)
    try:
        with _shapes_only(subject) if hollow else nullcontext():
            runner = Runner(subject, blocks, precision, torch.device("cpu" if hollow else device), hollow)
            model = describe(trace(runner, blocks), subject.module)
        if not hollow:
            add_times(model, runner, blocks, samples)
    except Refusal:
        raise
    except torch.OutOfMemoryError as error:
        raise Refusal(
            f"{source}: one layer does not fit on the device. Use smaller inputs, or --device none."
        ) from error
    except Exception as error:
        remedy = "If it needs the values of its tensors, use --device cpu or cuda. " if hollow else ""
        raise Refusal(
            f"{source}: the forward pass failed in {precision}: {type(error).__name__}: {error}\n"
            f"{remedy}If it mixes types, use --precision fp32 or amp_bf16."
        ) from error
    queries = [attention["queries"] for layer in model["types"] for attention in layer["attentions"]]
    sequence = subject.sequence or max(1, round(max(queries, default=1)))
    header = {"format": "shardwright-model", "version": 1, "name": subject.name, "precision": precision}
    return header | {"sequence": sequence} | model


def main(options: Namespace) -> None:
    source = options.source
    device = options.device or ("cuda" if torch.cuda.is_available() else "none")
    if device == "cuda" and not torch.cuda.is_available():
        raise Refusal(
            "torch sees no GPU. Use --device cpu to measure here, or --device none to derive from shapes."
        )
    if ":" not in source or source.lower().endswith(".json") or os.path.isdir(source):
        with plugin_refusals():
            source, config, model_type = ops.read_config(source)
            ops.check_output(options.output, source)
        subject = sources.from_config(source, json.loads(config), model_type, options.sequence)
    elif options.sequence is not None:
        raise Refusal("--sequence has no effect on a module, whose inputs give it. Leave it out.")
    else:
        with plugin_refusals():
            ops.check_output(options.output, source.rpartition(":")[0])
        subject = sources.from_function(source)
    profile = profile_subject(subject, source, device, options.precision, options.samples)
    with plugin_refusals():
        print(ops.store_model_profile(json.dumps(profile), options.output))
