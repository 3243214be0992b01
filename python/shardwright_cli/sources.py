"""Builds the module to profile, and one batch for it, from a config or from the user's function."""

import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .messages import Document, Refusal

LONGEST_DEFAULT_SEQUENCE = 4096
TASKS = ("CAUSAL_LM", "MASKED_LM", "IMAGE_CLASSIFICATION")
# They may name code on the hub.
KERNEL_KEYS = (
    "attn_implementation",
    "_attn_implementation",
    "experts_implementation",
    "_experts_implementation",
)


@dataclass
class Subject:
    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sequence: int | None = None


def from_function(source: str) -> Subject:
    place, _, name = source.rpartition(":")
    try:
        if place.lower().endswith(".py"):
            sys.path.insert(0, os.path.dirname(os.path.abspath(place)))
            scope = runpy.run_path(place)
        else:
            scope = vars(importlib.import_module(place))
        built = scope[name]() if callable(scope.get(name)) else None
    except Exception as error:
        raise Refusal(f"{source} raised {error!r}. Check that it runs by itself.") from error
    if not (isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], nn.Module)):
        raise Refusal(
            f"{place} needs a function {name!r} that returns (module, inputs), where the inputs are "
            "a tensor, a tuple of arguments or a dict of keywords."
        )
    module, inputs = built
    if isinstance(inputs, Mapping):
        return Subject(type(module).__name__, module, (), dict(inputs))
    return Subject(
        type(module).__name__, module, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    )


def _plain(value: Any) -> Any:
    """The config as `transformers` writes it: keys in lower case, numbers and flags without quotes."""
    if isinstance(value, dict) and "__float__" in value:  # how it writes infinity
        return float(value["__float__"])
    if isinstance(value, dict):
        kept = {key.lower(): v for key, v in value.items() if key.lower() not in KERNEL_KEYS}
        return {key: v if "label" in key else _plain(v) for key, v in kept.items()}
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for number in (int, float):
        try:
            return number(value)
        except ValueError:
            continue
    return value


def _config(transformers: Any, fields: Document, model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    # A few types have keys with capitals.
    spelt = {name.lower(): name for name in getattr(kind, "__dataclass_fields__", ())}
    fields = {spelt.get(key, key): value for key, value in _plain(fields).items() if key != "model_type"}
    return transformers.AutoConfig.for_model(model_type, **fields)


def _named_classes(transformers: Any, config: Any) -> list[Any]:
    named = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    return [
        kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    ]


def _build_language_model(transformers: Any, config: Any) -> Any:
    """With the head that the config names, but without the encoders of images or sound, if it has any."""
    named = _named_classes(transformers, config) if config.get_text_config() is config else []
    if not getattr(config, "is_encoder_decoder", False):
        for part in (config.get_text_config(), config):
            for task in ("CAUSAL_LM", "MASKED_LM"):
                if kind := getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(part), None):
                    part.use_cache = False
                    return next((k for k in named if k.config_class is type(part)), kind)._from_config(part)
    raise Refusal(
        f"transformers has no language model of type {config.model_type!r} that is one stack of layers."
    )


def _build(transformers: Any, config: Any) -> Any:
    config.use_cache = False
    tasks = ("SEQ_TO_SEQ_CAUSAL_LM",) if getattr(config, "is_encoder_decoder", False) else TASKS
    by_task = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(config), None) for task in tasks]
    for kind in (*_named_classes(transformers, config), *by_task):
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind(config)
    return transformers.AutoModel.from_config(config, trust_remote_code=False)


def _inputs(model: Any, sequence: int | None, source: str) -> tuple[dict[str, torch.Tensor], int | None]:
    config, task = model.config.get_text_config(), type(model).__name__
    takes_labels = "labels" in inspect.signature(model.forward).parameters
    if model.main_input_name == "pixel_values" and sequence is None:
        side = getattr(config, "image_size", 224)
        shape = side if isinstance(side, list | tuple) else (side, side)
        return {"pixel_values": torch.randn(1, getattr(config, "num_channels", 3), *shape)}, None
    if model.main_input_name != "input_ids":
        remedy = "Pass FILE.py:FUNCTION, where the function returns the model and its inputs."
        raise Refusal(
            f"{source}: the model takes {model.main_input_name}, not tokens. "
            + ("Leave out --sequence." if model.main_input_name == "pixel_values" else remedy)
        )
    limit = getattr(config, "max_position_embeddings", None) or 0
    sequence = sequence or (min(limit, LONGEST_DEFAULT_SEQUENCE) if limit > 0 else 2048)
    inputs = {"input_ids": torch.randint(config.vocab_size, (1, sequence))}
    if takes_labels and any(word in task for word in ("LM", "Generation")):
        inputs["labels"] = inputs["input_ids"]
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return inputs, sequence


def from_config(
    source: str, fields: Document, model_type: str, sequence: int | None, language_model: bool = False
) -> Subject:
    """The weights are on the meta device. Nothing is downloaded, and no code that the config names is run."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise Refusal("profiling a config needs transformers. Run `pip install transformers`.") from error
    transformers.logging.set_verbosity_error()
    if model_type not in transformers.CONFIG_MAPPING:
        raise Refusal(
            f"{source}: key 'model_type' is {model_type!r}, which transformers {transformers.__version__} "
            "does not know. Upgrade it, or pass FILE.py:FUNCTION."
        )
    try:
        config = _config(transformers, fields, model_type)
        with torch.device("meta"):
            model = (_build_language_model if language_model else _build)(transformers, config)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"{source}: transformers cannot build this model: {error}\nCorrect the config."
        ) from error
    inputs, sequence = _inputs(model, sequence, source)
    name = model_type if model.config.model_type == model_type else f"the language model of {model_type}"
    return Subject(name, model, (), inputs, sequence)
