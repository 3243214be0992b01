"""One device's step, on whole plain tensors, of which only those in use are on the device.

At each border it is compared with the sharded step, and then goes on from that step's value. A difference
is thus the work of one module's own code, and neither faults nor rounding errors travel on.
"""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._core.closeness import Precision, is_inexact, nudge
from ..._core.errors import cause_of
from ..._core.placements import Placements
from ..._core.tensors import full, is_sharded
from ..._core.walker import map_leaves, map_tensors, tensors_in
from .borders import Borders, Function, Key, Point, is_dense
from .findings import Finding, Findings
from .recording import Result, Trace, dense_buffers, namespace_of
from .shelf import Kept, Shelf, bytes_of
from .step import Step

#: A tensor that backward needs stays on the device if its memory is no larger.
SMALL_BYTES = 2**12
#: The plugin's operators that change only where a tensor lies.
MOVES = {"shard", "reshard", "from_local", "local", "full"}
#: What can be asked of a sharded tensor without its values.
FACTS = {
    "size",
    "dim",
    "numel",
    "stride",
    "is_floating_point",
    "is_complex",
    "__len__",
    "__hash__",
    "__set__",
}
VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
#: Some kernels of these add halves in half precision, which errs more the more rows one device has.
LONG_SUMS = {"embedding", "index_select", "gather", "layer_norm", "group_norm", "cross_entropy", "nll_loss"}
HALVES = (torch.float16, torch.bfloat16)


class _InPlaceOf(torch.autograd.Function):
    """A recorded value in the place of one that is not computed. Backward goes on to the inputs' borders."""

    @staticmethod
    def forward(context: Any, value: Tensor, *inputs: Tensor) -> Tensor:
        context.count = len(inputs)
        return value.clone()

    @staticmethod
    def backward(context: Any, _: Tensor) -> Any:
        return (None,) * (1 + context.count)


class Reference(Borders):
    """With a `seed`, the values that enter each module's own code are nudged."""

    def __init__(self, step: Step, trace: Trace, findings: Findings, seed: int = 0) -> None:
        super().__init__(step)
        self.trace, self.findings, self.ranks, self.seed = trace, findings, findings.ranks, seed
        #: Whole copies of sharded tensors, which must last since they may be written to.
        self.copies = WeakIdKeyDictionary()
        #: By parameter, when backward last reached it.
        self.reached: dict[str, int] = {}
        #: The calls of local_map that did not run, with their module and the reason.
        self.skipped: dict[Key, tuple[str, str]] = {}
        #: The modules that were given NaN or infinity, after which either may come out as the other.
        self.spoilt: set[str] = set()

    def run(self) -> None:
        with Shelf() as self.saved, self.step.rehearsed(self.trace.written) as parameters:
            with self.watching(parameters):
                hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
                with hooks if torch.is_grad_enabled() else contextlib.nullcontext():
                    output = self.forward()
                with self.unseen():
                    self.ranks.require_room(self.saved)
                    self._compare_buffers()
                self.backward(output)
            for name, parameter in parameters.items():
                self._compare_gradient(name, parameter)
                parameter.grad = None

    def _finding(self, module: str, what: str, backward: bool) -> Finding:
        return Finding(module, what, backward, self.trace.precision_of(module), next(self.findings.clock))

    def _compare_buffers(self) -> None:
        for name, buffer in dense_buffers(self.step.model):
            key, finding = ("buffer", name), self._finding(name.rpartition(".")[0], f"buffer {name}", False)
            if key in self.trace.values and self.findings.needs(key):
                kept = self.trace.values[key]
                finding.precision = max(finding.precision, Precision.of(buffer.dtype))
                self.findings.compare(key, finding, kept, kept.whole(), self.whole(buffer))

    def _compare_gradient(self, name: str, parameter: Tensor) -> None:
        key, users = ("parameter", name), self.trace.users.get(name) or [name.rpartition(".")[0]]
        kept = self.trace.gradients.get(key)
        if not (self.findings.needs(key) and parameter.requires_grad and torch.is_grad_enabled()):
            return
        finding = self._finding(users[-1], f"gradient of {name}", True)
        finding.order = self.reached.get(name, finding.order)
        finding.precision = max(self.trace.summed[name], *map(self.trace.precision_of, users))
        zeros = torch.zeros((), dtype=parameter.dtype, device=parameter.device).expand(parameter.shape)
        want = zeros if parameter.grad is None else full(parameter.grad).to_dense()
        self.findings.compare(key, finding, kept, zeros if kept is None else kept.whole(), want)

    def _nudge(self, tensor: Tensor, module: str, key: object, kept: Kept | None = None) -> None:
        if self.seed and is_inexact(tensor):
            sizes = kept.whole(absolute=True) if kept and kept.is_pending else None
            nudge(tensor, self.trace.precision_of(module), self.seed * zlib.crc32(repr(key).encode()), sizes)

    def _common(self, kept: Kept, got: Tensor) -> Tensor:
        """All ranks go on from the same values, so that they go the same way."""
        return got if kept.replicas_agree else self.ranks.from_first(got)

    def whole(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.names:
            return self.lent(tensor)
        if not is_sharded(tensor):
            return tensor
        if tensor not in self.copies:
            with torch.set_grad_enabled(tensor.requires_grad):
                self.copies[tensor] = full(tensor)
        whole: Tensor = self.copies[tensor]
        return whole

    def lent(self, parameter: Tensor) -> Tensor:
        if parameter in self.copies:
            whole: Tensor = self.copies[parameter]
            return whole
        name = self.names[id(parameter)]
        is_split = is_sharded(parameter) and not Placements.of(parameter).is_whole

        def arrived(gradient: Tensor | None) -> Tensor | None:
            self.reached[name] = next(self.findings.clock)
            with self.unseen():
                if gradient is None or not self.findings.needs(("parameter", name)):
                    return gradient
                return self.ranks.from_first(gradient.to_dense()) if is_split else gradient

        with torch.set_grad_enabled(parameter.requires_grad and not torch.is_inference_mode_enabled()):
            whole = full(parameter) if is_sharded(parameter) else parameter.clone()
        if whole.requires_grad:
            whole.register_hook(arrived)
        self._nudge(whole, self.module, name)
        if name in self.trace.written:
            self.copies[parameter] = whole
        return whole

    def value(self, point: Point, tensor: Tensor, by_hand: bool) -> Tensor | None:
        if (kept := self.trace.values.get(point.key)) is None:
            return None
        key, finding = ("value", point.key), self._finding(point.maker, point.what, False)
        got, own = kept.whole(), self.whole(tensor)
        nonfinite = "alike" if point.maker in self.spoilt else "same"
        fits = self.findings.compare(key, finding, kept, got, own, nonfinite)
        if not kept.shapes_agree:
            return None
        got = self._common(kept, got)
        if not fits:
            replaced: Tensor = _InPlaceOf.apply(got, own)
            return replaced
        if own.requires_grad and not kept.tracked and torch.is_grad_enabled():
            self.findings.refute(key, finding, "takes no gradient, but does on one device")
            return own.detach()
        # A tensor that was plain in the sharded step may be a constant of the user's.
        if kept.mesh is not None or own.requires_grad:
            if not point.exact:
                self._nudge(got, point.user, point.key, kept)
            # In place, so that aliases stay aliases. One element stands for all of an expanded dim.
            index = tuple(slice(None if stride else 1) for stride in own.stride())
            if own.grad_fn is not None or not own.requires_grad:
                own.data[index].copy_(got[index])
        if not self.seed and is_inexact(got) and got.itemsize > 1 and not got.isfinite().all():
            self.spoilt.add(point.user)
        return own

    def gradient(self, point: Point, gradient: Tensor | None) -> Tensor | None:
        kept, value = self.trace.gradients.get(point.key), self.trace.values[point.key]
        if kept is None and gradient is None:
            return None
        zeros = torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)
        got = zeros if kept is None else kept.whole()
        if point.key[0] not in self.skipped or point.key[1] == "output":
            finding = self._finding(point.user, f"gradient of {point.what}", True)
            want = zeros if gradient is None else full(gradient).to_dense()
            self.findings.compare(("gradient", point.key), finding, kept, got, want)
        if kept is None or not kept.shapes_agree:
            return None
        got = self._common(kept, got)
        self._nudge(got, point.maker, ("gradient", point.key), kept)
        return got

    def function(self, name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in FACTS or (name == "__get__" and function.__self__.__name__ not in VIEWS):  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        if namespace_of(function).endswith(".shardwright"):
            # Within a call whose inputs are joined, a plain tensor is whole already.
            if name not in MOVES and (name != "join_input" or self.frames[-1].by_hand):
                return function(*args, **kwargs)
            return self.whole(args[0]).clone() if "shard" in name else self.whole(args[0])
        args, kwargs = map_tensors(self.whole, (args, kwargs))
        if self.seed < 0 and name in LONG_SUMS and kwargs.get("max_norm") is None and "out" not in kwargs:
            halves = [tensor for tensor in tensors_in((args, kwargs)) if tensor.dtype in HALVES]
            if halves and not torch.is_autocast_enabled(halves[0].device.type):
                args, kwargs = map_tensors(lambda t: t.float() if t.dtype in HALVES else t, (args, kwargs))
                return function(*args, **kwargs).to(halves[0].dtype)
        return function(*args, **kwargs)

    def mapped(self, key: Key, whole: Function, sharded: Function, args: Any, kwargs: Any) -> Any:
        reason = "runs collectives of its own" if key in self.trace.talkers else ""
        if not reason:
            with self.unseen():
                args, kwargs = map_tensors(self.whole, (args, kwargs))
            if key not in self.trace.results:  # A recomputation may go further here than it did there.
                return whole(*args, **kwargs)
            try:
                output = whole(*args, **kwargs)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                reason = f"fails on whole tensors ({cause_of(error).strip():.200})"
            with self.unseen():
                if not (reason := self.ranks.merged(reason, max)):
                    return output
        if key not in self.trace.results:
            return sharded(*args, **kwargs)
        self.skipped[key] = self.module, reason
        with self.unseen():
            torch.set_rng_state(self.trace.generators[key][0])
            for state in self.trace.generators[key][1:]:
                torch.cuda.set_rng_state(state)
            inputs = tensors_in((args, kwargs))

            def recorded(_: str, result: Result) -> Any:
                return _InPlaceOf.apply(result.kept.whole(), *(inputs if result.kept.tracked else ()))

            return map_leaves(Result, recorded, self.trace.results[key])

    def chosen(self, key: Key, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        kept = self.trace.values.get((key, "indices"))
        if kept is None or not kept.shapes_agree or kept.shape != result[1].shape:
            return result
        indices, dim = self._common(kept, kept.whole()), args[2] if args[2:] else kwargs.get("dim", -1)
        if indices.equal(result[1]) or not ((indices >= 0) & (indices < args[0].size(dim))).all():
            return result
        values = args[0].gather(dim, indices)
        tied = values.sort(dim)[0].equal(result[0].sort(dim)[0]) and indices.sort(dim)[0].diff(dim=dim).all()
        return type(result)((values, indices)) if tied else result

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        with self.unseen():
            plain = tensor.detach()
            stays = not is_dense(plain) or is_sharded(plain) or plain.is_conj() or plain.is_neg()
            if stays or not plain.numel() or plain.untyped_storage().nbytes() <= SMALL_BYTES:
                return lambda: plain
            # Kernels expect the strides that they saved.
            shape, strides, dtype, device = plain.shape, plain.stride(), plain.dtype, plain.device
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            memory = bytes_of(plain.as_strided((span,), (1,)))
            alone = self.in_map or not self.frames or self.frames[-1].by_hand
            alone = alone or self.saved.takes_whole(memory)
            kept = self.saved.keep(memory if alone else self.ranks.spread(memory))
        return lambda: kept.whole().to(device).view(dtype).as_strided(shape, strides)

    def _unpack(self, restore: Callable[[], Tensor]) -> Tensor:
        with self.unseen():
            return restore()
