"""Reading a checkpoint's pickles without running code of the file's choice.

A pickle names classes and functions, and calls them. Here it may call those that only build data, those in
torch.serialization's safe globals, and those that the state being loaded is made of. Any other class is never
imported or called: if it is a plain record, its instances are put together from their fields.
"""

import _compat_pickle
import contextlib
import enum
import functools
import importlib
import io
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import torch

from .._compat.torch_private import load_archive, tensor_globals

#: A module, and a name in it.
Global = tuple[str, str]

DATA = {
    "builtins": "Ellipsis bool bytearray bytes complex dict float frozenset int list object range set slice "
    "str tuple",
    "collections": "ChainMap Counter OrderedDict UserDict UserList defaultdict deque",
    "_io": "BytesIO",
    "argparse": "Namespace",
    "array": "_array_reconstructor array",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "itertools": "count",
    "pathlib": "PosixPath PurePosixPath PureWindowsPath",
    "random": "Random",
    "re": "_compile",
    "time": "struct_time",
    "types": "SimpleNamespace",
    "uuid": "SafeUUID UUID",
    "numpy": "bool bool_ complex128 complex64 dtype float16 float32 float64 int16 int32 int64 int8 uint16 "
    "uint32 uint64 uint8",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._sfc64": "SFC64",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "torch": "channels_last channels_last_3d contiguous_format preserve_format",
    "torch._C": "Generator",
    "torch.torch_version": "TorchVersion",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata "
    "MetadataIndex StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    "shardwright._core.placements": "Placements",
    "shardwright._inspect.explain": "Explanation Row Text",
    "shardwright._inspect.traffic": "Collective Traffic",
    "shardwright._plan.spec": "Plan Prediction",
}
KNOWN = {(module, name) for module, names in DATA.items() for name in names.split()}
#: Where release 0.1.0 had our own reports, and where Python 3.13 has its paths.
MOVED = {
    "shardwright._explain": "shardwright._inspect.explain",
    "shardwright._plan": "shardwright._plan.spec",
    "shardwright._traffic": "shardwright._inspect.traffic",
    "pathlib._local": "pathlib",
}
#: These can reach anything, so it is not enough that the state holds them.
POWERFUL = frozenset(
    "_operator _pickle builtins importlib marshal operator os pickle posix subprocess sys types".split()  # noqa: SIM905
)
#: The special methods that a record may define. Reading one calls at most the comparisons and the hash.
RECORD_METHODS = frozenset(
    f"__{name}__"
    for name in """annotate annotate_func class_getitem delattr eq format ge getnewargs getstate gt hash init
    init_subclass le lt ne new post_init replace repr setattr str""".split()  # noqa: SIM905
)
#: What pickle and the containers' constructors call by name.
CONTAINER_METHODS = frozenset({"add", "append", "extend", "keys"})
ARRAY = ("numpy", "ndarray")


class Untrusted(pickle.UnpicklingError):
    """Its text is the name of a class or function that the pickle may not use."""


class _Name:
    """Stands for a class or function that must not be called, by the pickle or by anything that it calls."""

    def __init__(self, module: str, name: str) -> None:
        self.where = module, name

    def __call__(self, *_: object) -> NoReturn:
        raise Untrusted(".".join(self.where))


def _imported(module: str, name: str) -> Any:
    """Looks without importing, and without asking any __getattr__."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    return found


def _is_record(kind: Any) -> bool:
    """Whether instances are no more than their fields, as those of a dataclass or a named tuple are."""

    def acts(name: str, member: Any) -> bool:
        if name == "__setstate__" and getattr(member, "__module__", "") == "dataclasses":
            return False
        special = name.startswith("__") and name.endswith("__") and name not in RECORD_METHODS
        is_code = (callable(member) and not isinstance(member, type)) or isinstance(member, property)
        return is_code and (special or name in CONTAINER_METHODS)

    return isinstance(kind, type) and not any(
        acts(*item) for base in kind.__mro__ if base not in (object, tuple) for item in vars(base).items()
    )


class _Recorder(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, 2)
        self.named: dict[Global, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | torch.UntypedStorage | torch.TypedStorage):
            return int, ()
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            self.named[value.__module__, value.__qualname__] = value
        return NotImplemented


def named_by(values: Iterable[Any]) -> dict[Global, Any]:
    """The classes and functions that pickles of these values name, leaving tensors aside."""
    with open(os.devnull, "wb") as nowhere:
        recorder = _Recorder(nowhere)
        for value in values:
            with contextlib.suppress(Exception):  # What only keeps a place in the state need not pickle.
                recorder.dump(value)
    return recorder.named


class Reader:
    """`held` are the values of the state that is being loaded."""

    def __init__(self, held: Iterable[Any] = ()) -> None:
        self.values = list(held)
        pairs = (
            entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}")
            for entry in torch.serialization.get_safe_globals()
        )
        self.safe = tensor_globals() | {name: value for value, name in pairs}

    @functools.cached_property
    def held(self) -> dict[Global, Any]:
        named = named_by(self.values).items()
        return {where: value for where, value in named if where[0] not in POWERFUL and where != ARRAY}

    def loads(self, data: bytes) -> Any:
        """Reads what pickle.dumps wrote."""
        return _Unpickler(io.BytesIO(data), self).load()

    def load_archive(self, data: bytes) -> Any:
        """Reads what torch.save wrote."""
        return load_archive(io.BytesIO(data), _Unpickler, reader=self)


class _Unpickler(pickle._Unpickler):
    """The unpickler in Python, since that in C does not let single instructions be checked."""

    stack: list[Any]
    memo: dict[int, Any]
    proto: int

    def __init__(self, file: Any, reader: Reader) -> None:
        super().__init__(file, encoding="utf-8")
        self.reader = reader
        self.names: weakref.WeakSet[_Name] = weakref.WeakSet()
        self.records: set[type] = set()
        self.found: dict[int, Any] = {}

    def load(self) -> Any:
        result = super().load()
        self.memo.clear()
        for name in self.names:  # It is still alive, so it is part of the result.
            name()
        return result

    def find_class(self, module: str, name: str) -> Any:
        if self.proto < 3:
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        module = MOVED.get(module, module)
        if (found := self._trusted(module, name)) is None:
            self.names.add(unknown := _Name(module, name))
            return unknown
        self.found[id(found)] = found
        return found

    def _trusted(self, module: str, name: str) -> Any:
        if (text := f"{module}.{name}") in self.reader.safe:
            return self.reader.safe[text]
        if (module, name) in KNOWN:
            found = getattr(importlib.import_module(module), name)
            return functools.partial(_new_array, found) if name == "_reconstruct" else found
        if text == "builtins.getattr":
            return self._member
        kind = _imported(module, name)
        if isinstance(kind, enum.EnumMeta) and kind.__members__:
            return kind
        return self.reader.held.get((module, name))

    def _member(self, owner: Any, name: str) -> Any:
        """A class within a class, or a member of an enumeration."""
        if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
            return owner.__members__[name]
        if not isinstance(owner, _Name | type):
            raise Untrusted("builtins.getattr")
        module, outer = owner.where if isinstance(owner, _Name) else (owner.__module__, owner.__qualname__)
        return self.find_class(module, f"{outer}.{name}")

    def _new(self) -> None:
        name, fields = self.stack[-2:]
        if not isinstance(name, _Name):
            return _STEPS[pickle.NEWOBJ[0]](self)
        kind = _imported(*name.where)
        if not _is_record(kind) or (fields and not issubclass(kind, tuple)):
            name()
        self.records.add(kind)
        self.stack[-2:] = [tuple.__new__(kind, fields) if issubclass(kind, tuple) else object.__new__(kind)]

    def _build(self) -> None:
        target = self.stack[-2]
        if id(target) in self.found or isinstance(target, type | enum.Enum | _Name):
            raise pickle.UnpicklingError("it would change a class or a function")
        if type(target) in self.records:
            return _set_fields(target, self.stack.pop())
        _STEPS[pickle.BUILD[0]](self)
        if isinstance(target, _imported("numpy", "dtype") or ()):
            _check_dtype(target)

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.NEWOBJ[0]: _new,
        pickle.BUILD[0]: _build,
    }


_STEPS = pickle._Unpickler.dispatch


def _set_fields(record: Any, state: Any) -> None:
    """As pickle does, but past any __setattr__ and any property."""
    kind = type(record)
    if hasattr(kind, "__setstate__"):  # A frozen dataclass with slots.
        record.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(record).update(attributes)
    for name, value in (slots or {}).items():
        types.MemberDescriptorType.__set__(getattr(kind, name), record, value)


def _new_array(reconstruct: Callable[..., Any], kind: Any, *rest: Any) -> Any:
    """ndarray itself is never handed out, since its constructor takes any bytes for pointers."""
    is_array = isinstance(kind, _Name) and kind.where == ARRAY
    return reconstruct(_imported(*ARRAY) if is_array else kind() if isinstance(kind, _Name) else kind, *rest)


def _check_dtype(dtype: Any) -> None:
    """With forged flags or sizes, NumPy too would take bytes for pointers."""
    formats = importlib.import_module("numpy.lib.format")
    honest = formats.descr_to_dtype(dtype.descr if dtype.names else dtype.str)
    if (honest.itemsize, honest.flags & 0x3F) != (dtype.itemsize, dtype.flags & 0x3F):
        raise pickle.UnpicklingError("it has a forged NumPy dtype")


def needs_trust(value: Any) -> str | None:
    """What a state that does not hold this value would lack to open it, if anything."""
    if named_by([value]).keys() <= {*KNOWN, ARRAY}:
        return None
    torch.save(value, buffer := io.BytesIO())
    try:
        Reader().load_archive(buffer.getvalue())
    except Untrusted as error:
        return str(error)
    return None
