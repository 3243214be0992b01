"""`shardwright profile model`. The plugin fits the readings and stores the profile."""

import json
import logging
import os
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from shardwright._compat.torch_private import NEEDS_VALUES, FakeTensorMode
from shardwright._core.ops import ops
from shardwright._model.blocks import find_blocks
from shardwright._plan.capture import capture_step

from . import sources
from .messages import Document, Refusal, plugin_refusals
from .runner import Runner
from .stopwatch import add_times


def _keeping_layers() -> Any:
    """LayerDrop skips a layer if one random number is small."""
    rand = torch.rand

    def draw(*size: Any, **options: Any) -> Any:
        return torch.tensor(1.0) if size in (([],), ((),)) and not options else rand(*size, **options)

    return patch("torch.rand", draw)


def _fusing_attention() -> Any:
    """As on a GPU. The CPU's kernel does so only if it sees neither dropout nor narrow values."""
    attention = torch.nn.functional.scaled_dot_product_attention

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

    return patch("torch.nn.functional.scaled_dot_product_attention", fused)


def _describe(runner: Runner, blocks: Sequence[nn.Module]) -> Document:
    """Captures the step as sw.plan does, but ends it after forward and keeps nothing for backward. A model
    that has to run with values then needs room for one layer's activations."""
    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
    with (
        runner.prepared(),
        runner.module.register_forward_hook(lambda *_: ()),
        torch.autograd.graph.saved_tensors_hooks(lambda saved: ops.note_saved(saved), lambda none: none),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*cannot be followed without its values")
        capture = capture_step(runner.module, runner.inputs(runner.batch), runner.device.type)
    classes = {name: type(own).__name__ for name, own in runner.module.named_modules() if own in blocks}
    with plugin_refusals():
        return dict(
            json.loads(ops.profile_layers(capture, list(classes), list(classes.values()), runner.batch))
        )


def profile_subject(
    subject: sources.Subject, source: str, device: str, precision: str, samples: int
) -> Document:
    hollow = device == "none"
    blocks = find_blocks(subject.module)
    try:
        runner = Runner(subject, blocks, precision, torch.device("cpu" if hollow else device), hollow)
        with _keeping_layers(), _fusing_attention() if hollow else nullcontext():
            model = _describe(runner, blocks)
            if not hollow:
                add_times(model, runner, blocks, samples)
    except Refusal:
        raise
    except torch.OutOfMemoryError as error:
        raise Refusal(
            f"{source}: one layer does not fit on the device. Use smaller inputs, or --device none."
        ) from error
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, NEEDS_VALUES) else error
        remedy = "If it needs the values of its tensors, use --device cpu or cuda. " if hollow else ""
        raise Refusal(
            f"{source}: the forward pass failed in {precision}: {type(cause).__name__}: {cause}\n"
            f"{remedy}If it mixes types, use --precision fp32 or amp_bf16."
        ) from error
    queries = [attention["queries"] for layer in model["types"] for attention in layer["attentions"]]
    sequence = subject.sequence or max(1, round(max(queries, default=1)))
    return model | {"name": subject.name, "precision": precision, "sequence": sequence}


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
