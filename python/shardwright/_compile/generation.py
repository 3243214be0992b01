"""What a compiled model of transformers changes in `generate`, so that a few graphs serve every token."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat.dynamo_private import generation_settings, mark_free
from .._core.mesh import meshes
from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import is_sharded
from .._model import host_draws
from .._model.prompts import BY_TOKEN
from .._model.state import ParallelState
from .dynamo import Forward

#: A static cache is read whole for every token, so one for longer texts would cost more than graphs gain.
LEAST_TOKENS, MOST_TOKENS = 64, 2048
MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
#: The keywords under which releases of transformers pass a cache.
CACHES = ("cache", "past_key_values")
#: What makes masks with windows. A model may use neither, although its config has a window.
WINDOWS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
#: transformers makes no static cache shorter than this attribute, which is the longest that it has made.
LONGEST = "_previous_max_cache_length"
#: A prompt, a further token, one row, padding and each kind of cache need captures of their own.
MOST_CAPTURES = 32


class Generation:
    """Has the methods that take the place of the model's own."""

    def __init__(self, model: Any, compiled: Forward) -> None:
        self.model, self.kind, self.compiled = model, type(model), compiled
        #: Of the running call: whether the choice of a cache is ours, and whether we took a static one.
        self.may_choose = self.has_chosen = False
        #: Whether the model has raised with that cache, as opposed to a streamer or a logits processor.
        self.has_failed = False

    @property
    def state(self) -> ParallelState:
        state = ParallelState.of(self.model)
        assert state
        return state

    def members(self) -> dict[str, Any]:
        if not hasattr(self.kind, "_prepare_cache_for_generation"):
            return {}
        prepare_inputs = self.kind.prepare_inputs_for_generation
        return {
            "generate": _method(self.kind.generate, self.generate),
            "_prepare_cache_for_generation": _method(self.prepare_cache, self.watched(self.prepare_cache)),
            "prepare_inputs_for_generation": _method(prepare_inputs, self.watched(prepare_inputs)),
        }

    def forward(self) -> Forward:
        def step(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return self.compiled(*args, **kwargs)
            for name, value in kwargs.items():
                if name.removeprefix("decoder_") in BY_TOKEN:
                    kwargs[name] = _of_one_kind(name, value, self.state.mesh)
                elif name in CACHES:
                    _free_sizes_of(value)
            return self.compiled(*args, **kwargs)

        return functools.update_wrapper(self.watched(step), self.compiled, updated=())

    def watched(self, function: Forward) -> Forward:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception:
                self.has_failed = self.has_chosen
                raise

        return call

    def generate(self, twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        """If the model fails with the cache that we chose, the call begins again with its own choice."""
        args, kwargs, streamer = _with_resuming_streamer(self.kind.generate, args, kwargs)
        rewind = _rewinding_draws(self.model.device)
        try:
            with self.attempt(self.state.takes_static_cache):
                return self.kind.generate(twin, *args, **kwargs)
        except _Unsuited as unsuited:
            is_lasting = unsuited.is_lasting
        rewind()
        if streamer:
            streamer.rewind()
        with self.attempt(False):
            results = self.kind.generate(twin, *args, **kwargs)
        # Only now is it known that the cache was at fault, and not the arguments.
        self.state.takes_static_cache = not is_lasting
        return results

    @contextlib.contextmanager
    def attempt(self, may_choose: bool) -> Iterator[None]:
        outer = self.may_choose, self.has_chosen, self.has_failed
        self.may_choose, self.has_chosen, self.has_failed = may_choose, False, False
        try:
            with generation_settings(MOST_CAPTURES, r".*\.max_cache_len"):
                yield
        except Exception as error:
            if self.has_failed and _is_everywhere(error, self.state.mesh):
                raise _Unsuited(not isinstance(error, torch.OutOfMemoryError)) from error
            raise
        finally:
            self.may_choose, self.has_chosen, self.has_failed = outer

    def prepare_cache(
        self, twin: Any, config: Any, inputs: dict[str, Any], mode: Any, rows: int, tokens: int
    ) -> Any:
        config.disable_compile = True  # It would hand the compiled model to torch.compile.
        is_free = config.cache_implementation is None and all(inputs.get(name) is None for name in CACHES)
        # A cache that is returned may be continued, which a static one has no room for.
        is_private = not (config.return_dict_in_generate or getattr(config, "is_assistant", False))
        suits = getattr(twin, "_can_compile_fullgraph", False) and not twin.config.is_encoder_decoder
        suits = suits and not getattr(config, "prefill_chunk_size", None)  # That fixes the cache's dtype.
        suits = suits and config.use_cache is not False and mode in MODES and tokens <= MOST_TOKENS
        if not (self.may_choose and is_free and is_private and suits):
            return self.kind._prepare_cache_for_generation(twin, config, inputs, mode, rows, tokens)
        self.has_chosen, config.cache_implementation = True, "static"
        tokens = max(1 << (tokens - 1).bit_length(), LEAST_TOKENS)
        longest = vars(twin).pop(LONGEST, -1)
        try:
            result = self.kind._prepare_cache_for_generation(twin, config, inputs, mode, rows, tokens)
        finally:
            vars(twin)[LONGEST] = longest
        for name in CACHES:
            _leave_windows_to_masks(twin, getattr(inputs.get(name), "layers", []), tokens)
        return result


class _Unsuited(Exception):
    """All ranks have failed with the cache that we chose."""

    def __init__(self, is_lasting: bool) -> None:
        self.is_lasting = is_lasting


def _method(like: Forward, function: Forward) -> Forward:
    """transformers reads the signatures of a model's methods."""
    return functools.wraps(like)(lambda *args, **kwargs: function(*args, **kwargs))


def _is_everywhere(error: Exception, mesh: str) -> bool:
    try:
        return bool(ops.first_difference([f"generate raised {type(error).__name__}"], mesh) < 0)
    except RuntimeError:  # The others have gone on.
        return False


def _rewinding_draws(device: torch.device) -> Callable[[], None]:
    """A function that puts the generators back to where they are now."""
    on_host, of_python = torch.get_rng_state(), host_draws.states()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def rewind() -> None:
        torch.set_rng_state(on_host)
        host_draws.restore(of_python)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)

    return rewind


class _ResumingStreamer:
    """Passes on only what no earlier attempt has."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.seen, self.passed = streamer, 0, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.streamer, name)

    def put(self, *args: Any, **kwargs: Any) -> None:
        self.seen += 1
        if self.seen > self.passed:
            self.passed = self.seen
            self.streamer.put(*args, **kwargs)

    def rewind(self) -> None:
        self.seen = 0


def _with_resuming_streamer(
    generate: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], _ResumingStreamer | None]:
    if kwargs.get("streamer") is not None:
        streamer = _ResumingStreamer(kwargs["streamer"])
        return args, {**kwargs, "streamer": streamer}, streamer
    names = list(inspect.signature(generate).parameters)[1 : len(args) + 1] if len(args) > 1 else []
    if "streamer" in names and args[k := names.index("streamer")] is not None:
        streamer = _ResumingStreamer(args[k])
        return (*args[:k], streamer, *args[k + 1 :]), kwargs, streamer
    return args, kwargs, None


def _leave_windows_to_masks(model: Any, layers: list[Any], tokens: int) -> None:
    """A layer that slides counts its tokens in Python and branches on that, so no recording would repeat."""
    caches = sys.modules["transformers.cache_utils"]
    sources = {sys.modules.get(kind.__module__) for part in model.modules() for kind in type(part).__mro__}
    for k, layer in enumerate(layers):
        if type(layer) is caches.StaticSlidingWindowLayer:
            if not any(hasattr(source, name) for source in sources for name in WINDOWS):
                raise ValueError("only the model's own cache applies its window")
            layers[k] = caches.StaticLayer(max_cache_len=tokens)
            layers[k].is_sliding = True  # A window's mask takes its sizes from such a layer.


def _of_one_kind(name: str, value: Any, mesh: str) -> Any:
    """Dynamo captures again for a tensor that was plain and is now sharded, and once a size has changed."""
    if type(value) is dict:
        return {key: _of_one_kind(name, mask, mesh) for key, mask in value.items()}
    if type(value) is not Tensor or value.dim() < 2 or (value.requires_grad and torch.is_grad_enabled()):
        return value
    if not is_sharded(value):
        value = ops.shard(value, mesh, str(Placements.whole(meshes[mesh].ndim)))
    # Dynamo would also guard the base of a view. And the marks stay off the caller's tensor.
    value = value.detach()
    last = value.dim() - 1
    mark_free(value, [0, 1] if name.endswith("embeds") else sorted({0, last - 1, last}))
    return value


def _free_sizes_of(cache: Any) -> None:
    for layer in getattr(cache, "layers", ()):
        for states in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            if isinstance(states, Tensor) and states.dim() == 4:
                mark_free(states, [0, 2])
