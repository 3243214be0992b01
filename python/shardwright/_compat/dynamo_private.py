"""The private names of Dynamo and Inductor. Those take seconds to load, so each function imports its own."""

import contextlib
import contextvars
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .patch import around
from .torch_private import FakeTensor, FakeTensorMode, disable_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])

#: The module that torch.compile was given, from the one that it returned.
compiled_module_of: Callable[[Any], nn.Module] = attrgetter("_orig_mod")


def compiles_with(context: Any) -> str:
    """For the context of such a module: "inductor", "another", or nothing for torch.compiler.disable."""
    if not context.callback:
        return ""
    return "another" if context.compiler_config is None else "inductor"


def dynamo_errors() -> Any:
    """The module of Dynamo's exceptions."""
    from torch._dynamo import exc

    return exc


def is_runtime_assertion(target: object) -> bool:
    """Whether a node of Dynamo's graph checks something that Dynamo has assumed."""
    return target is torch.ops.aten._assert_scalar.default


def needs_values_error() -> type[Exception]:
    """What Dynamo lets out where a size that it cannot know decides something."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def is_from_cleanup(error: BaseException) -> bool:
    """Dynamo may fail to clear away a capture that it has given up, and then raises a bare error."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "_cleanup_output_graph" for frame, _ in frames)


def never_compile(*functions: Any) -> None:
    """Eager code between graphs then runs these as they are. A graph may still inline them."""
    from torch._dynamo.eval_frame import skip_code

    for function in functions:
        skip_code(function.__code__)


def forget_compiled(function: Callable[..., Any]) -> None:
    """Drops what Dynamo has cached for the function's code."""
    from torch._dynamo.eval_frame import remove_from_cache

    remove_from_cache(function)


#: The methods of a logger that models call from forward. transformers adds the last two.
_NOTICES = ("debug", "info", "warning", "info_once", "warning_once")


def _log_after_graph(original: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Has Dynamo make a logger's call once the graph has run, where it would otherwise end the graph."""
    from torch._dynamo.source import GlobalSource
    from torch._dynamo.variables.constant import ConstantVariable
    from torch._dynamo.variables.misc import DebuggingVariable

    # Of the subgraphs, only a checkpoint's is sure to run, and none can hand out a tensor.
    tracer, fixed = tx.output.current_tracer, list(kwargs.values())
    while tracer.parent is not None and "checkpoint" in str(tracer.source_target):
        tracer, fixed = tracer.parent, [*args, *kwargs.values()]
    movable = tracer.parent is None and all(value.is_python_constant() for value in fixed)
    if name not in _NOTICES or logger.source is None or not movable:
        return original(logger, tx, name, args, kwargs)
    options = {key: value.as_python_constant() for key, value in kwargs.items()}
    log = disable_dynamo(lambda real, *values: getattr(real, name)(*values, **options))
    call = DebuggingVariable(log, source=GlobalSource(tx.output.install_global("__notice", log)))
    tx.output.root_tx.debug_locals.append((call, [logger, *args]))
    return ConstantVariable.create(None)


_DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "use_numpy_random_stream": True,
    "specialize_float": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}
_wants_settings = contextvars.ContextVar("wants_settings", default=False)


def with_dynamo_settings(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it. In what Dynamo captures meanwhile, it goes on past a logger's notices, and has the settings
    that patches.py explains. They are made only then, so that a call that captures nothing stays cheap."""
    _watch_captures()
    before = _wants_settings.set(True)
    try:
        return compiled(*args, **kwargs)
    finally:
        _wants_settings.reset(before)


@functools.cache
def _watch_captures() -> None:
    from torch._dynamo import config, convert_frame
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    loggers: Any = LoggingLoggerVariable

    def capture(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not _wants_settings.get():
            return original(*args, **kwargs)
        log = loggers.call_method
        loggers.call_method = lambda *arguments: _log_after_graph(log, *arguments)
        try:
            with config.patch(_DYNAMO_SETTINGS):
                return original(*args, **kwargs)
        finally:
            loggers.call_method = log

    convert_frame._compile = around(capture)(convert_frame._compile)


def fake_mode() -> Any:
    """A scope whose new tensors have no memory, and suit trace_on_fakes and Inductor."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def trace_on_fakes(function: Callable[..., Any], inputs: Sequence[Tensor]) -> torch.fx.GraphModule:
    """make_fx, for a function that may also read real tensors."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def inductor_compile(graph: torch.fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]) -> Any:
    """Inductor's code for a graph of ATen operators."""
    from torch._inductor import compile

    return compile(graph, [*inputs], options)


def constant_in_graphs(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without loading Dynamo: it runs for real while Dynamo traces."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


def traced_backend() -> str:
    """While Dynamo traces, the name of the backend."""
    return str(getattr(_tracer().output.compiler_fn, "_compiler_name", ""))


def traces_one_graph() -> bool:
    """Whether Dynamo traces with fullgraph=True."""
    return bool(_tracer().one_graph)


def breaks_before_call() -> bool:
    """Whether a break in the function that Dynamo is tracing would end the graph before that is called."""
    output = _tracer().output
    return output.current_tx is not output.root_tx and not torch._dynamo.config.nested_graph_breaks


def traced_inputs() -> list[Any]:
    """The real inputs of the graph that Dynamo is tracing, so far."""
    inputs = _tracer().output.root_tracer.graph.find_nodes(op="placeholder")
    return [node.meta["grapharg"].example for node in inputs]


def keep_while_tracing(value: object) -> None:
    """It lives until the backend has had the graph, or until Dynamo gives up."""
    vars(_tracer().output).setdefault("shardwright_kept", []).append(value)


def or_graph_break(work: Callable[[], Any]) -> Any:
    """Dynamo traces this. If `work` fails on its stand-ins, that ends the graph instead of raising."""
    from torch._dynamo.comptime import comptime

    results: list[Any] = []
    attempt = lambda: results.append(work())  # noqa: E731, F841
    comptime(_trace_attempt)
    return results[0]


def _trace_attempt(context: Any) -> None:
    exc, attempt = dynamo_errors(), context.get_local("attempt")
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    try:
        attempt._i_will_not_complain_if_bc_breaks_VariableTracker().call_function(tracer, [], {})
    except (exc.RestartAnalysis, exc.Unsupported):
        raise
    except Exception as error:
        context.graph_break(str(error))


def as_subgraph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo makes one node of this call, whose first argument is the graph of the function."""
    return torch.ops.higher_order.wrap(function, *args, **kwargs)


def as_if_compiling() -> Any:
    """A scope in which torch.compiler.is_compiling is true. torch 2.11 has only the flag."""
    from unittest import mock

    scope = getattr(torch.compiler, "_compile_session_context", None)
    return scope() if scope else mock.patch.object(torch.compiler, "_is_compiling_flag", True)


def with_free_sizes(tensor: Tensor) -> Tensor:
    """Dynamo takes each of its sizes over 1 for a symbol, unless the code fixes it."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, [dim for dim, size in enumerate(tensor.shape) if size > 1])
    return tensor


def mark_free(tensor: Tensor, dims: list[int]) -> None:
    """Dynamo takes these sizes for symbols from its first capture on, unless they are 1."""
    if not vars(tensor).get("_dynamo_weak_dynamic_indices", set()).issuperset(dims):
        torch._dynamo.maybe_mark_dynamic(tensor, dims)


@contextlib.contextmanager
def generation_settings(captures: int, free_numbers: str) -> Iterator[None]:
    """A function may have so many captures, and integers whose source has that pattern are symbols."""
    from torch._dynamo import config

    sources = ",".join(filter(None, (torch.compiler.config.dynamic_sources, free_numbers)))
    compiler: Any = torch.compiler.config
    with (
        config.patch(recompile_limit=max(captures, config.recompile_limit)),
        compiler.patch(dynamic_sources=sources),
    ):
        yield


def example_of(node: torch.fx.Node) -> Any:
    """The fake value that Dynamo has found for a node, or None."""
    return node.meta.get("example_value")


def aten_graph_of(graph: torch.fx.GraphModule) -> tuple[torch.fx.GraphModule, Any]:
    """A graph of Dynamo's as ATen operators with the same symbols, and the ShapeEnv of those."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import TracingContext, tracing
    from torch.fx.experimental.proxy_tensor import make_fx

    fakes = [example_of(node) for node in graph.graph.find_nodes(op="placeholder")]
    mode = next(fake.fake_mode for fake in fakes if isinstance(fake, FakeTensor))
    # In torch 2.11, the C++ code of linear would fix the sizes. Python's takes interpolation apart.
    composites = enable_python_dispatcher if torch.__version__ < "2.12" else contextlib.nullcontext
    with tracing(TracingContext(mode)), mode, composites():
        return make_fx(graph, _allow_non_fake_inputs=True)(*fakes), mode.shape_env


def write_package(program: Any, file: Any, options: dict[str, Any]) -> None:
    """AOTInductor's package of an exported program."""
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=file, inductor_configs=options)


def load_package(path: str) -> Any:
    """What runs such a package on a list of tensors."""
    return torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, -1)


def failing_frames_run(is_on: bool) -> Any:
    """A scope in which Dynamo runs a frame eagerly if it fails to capture it."""
    return torch._dynamo.config.patch(suppress_errors=True) if is_on else contextlib.nullcontext()
