"""Which CUDA kernels are replaced, and which of CUDA's rules each replacement keeps."""

import functools
import importlib.util
import re
import warnings
from pathlib import Path

import torch

from . import BUILD, dry_runs

#: Their CUDA kernels are host code that calls only the runtime or other operators, so the real ones run.
REAL = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "record_stream"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "_fused_sdp_choice", "is_pinned"),
}
#: Composite operators that reach CUDA kernels, or cuDNN, without going through the dispatcher.
COMPOSITE = ["copy_", "convolution", "_convolution"]

TRAITS = {
    "synchronizes": r"nonzero|masked_select|_unique2?|unique_\w+|bincount|equal|repeat_interleave|_ctc_loss",
    "indexes": r"index|_index_put_impl_",
    "floating_only": r"mm|bmm|addmm_?|addbmm_?|baddbmm_?|addmv_?|v?dot",
    "over_lists": r"_foreach_\w+",
    "matching_lists": r"_fused_(adamw?|sgd|adagrad)_",
    "copies": r"copy_|_foreach_copy_|cat|_?stack|_chunk_cat|split_with_sizes_copy",
    "any_device": r"_ctc_loss\w*",
}
ASSERTIONS = {
    r"index\w*|_index_put_impl_|gather|scatter\w*|take|put_|nll_loss\w*|_embedding_bag\w*": [
        "out of bounds",
        "out of range",
        "out of DATA bounds",
    ],
    r"binary_cross_entropy": ["between 0 and 1"],
    r"bernoulli_?": ["p_in >= 0"],
    r"multinomial": ["probability tensor contains", "invalid multinomial"],
    r"_assert_async": [""],
}

kernels = torch.library.Library("simgpu_kernels", "DEF")
substituted = []


def substitute(*names):
    """Makes the function stand in for these operators' CUDA kernels. It gets, and returns, CPU tensors."""

    def register(function):
        @functools.wraps(function)
        def plainly(*arguments, **keywords):
            with torch._C.DisableTorchFunction():
                return function(*arguments, **keywords)

        for name in names:
            base, _, overload = name.partition(".")
            schema = str(torch._C._get_schema(f"aten::{base}", overload)).removeprefix("aten::")
            kernels.define(schema)
            kernels.impl(name, plainly, "CompositeExplicitAutograd")
            substituted.append(name)
        return function

    return register


def without_device_check():
    """The operators whose generated wrappers leave it to the kernel to compare the devices."""
    folder = importlib.util.find_spec("torchgen").submodule_search_locations[0]
    entries = Path(folder, "packaged/ATen/native/native_functions.yaml").read_text().split("\n- func: ")
    return {entry.partition("(")[0] for entry in entries if "\n  device_check: NoCheck" in entry}


def install():
    torch.ops.load_library(BUILD / "libsimgpu_operators.so")
    from . import attention, draws, layers, products, recurrent  # noqa: F401  (They register substitutes.)

    names = {*torch.ops.simgpu.cuda_operators(True), *COMPOSITE, *substituted}
    unchecked, real_kernels = without_device_check(), dry_runs.current_kernels(names)
    traits = {trait: re.compile(pattern) for trait, pattern in TRAITS.items()}
    assertions = {re.compile(pattern): parts for pattern, parts in ASSERTIONS.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in names:
            base = name.partition(".")[0]
            if base in REAL:
                continue
            words = [trait for trait, pattern in traits.items() if pattern.fullmatch(base)]
            words += [] if name in unchecked else ["same_device"]
            parts = [
                part for pattern, parts in assertions.items() if pattern.fullmatch(base) for part in parts
            ]
            torch.ops.simgpu.route(name, words, [], parts)
        dry_runs.install(real_kernels)
        recurrent.install()
