"""`shardwright profile`, `verify`, `demo` and `doctor`. They start even without a working torch."""

import argparse
import importlib
import importlib.util
import re
import sys
from typing import Any, NoReturn

from . import doctor
from .launch import become_torchrun
from .messages import Refusal


class Parser(argparse.ArgumentParser):
    """Takes and refuses options as the native commands do."""

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See `{self.prog} --help`.")

    def count(self, flag: str, most: int, default: int | None, help: str) -> None:
        def read(text: str) -> int:
            if not (text.strip().isdecimal() and 1 <= int(text) <= most):
                raise Refusal(f"{flag} is {text!r}; give a whole number from 1 to {most}.")
            return int(text)

        help += f" (default: {default})" if default else ""
        self.add_argument(flag, type=read, default=default, metavar="N", help=help)

    def word(self, flag: str, words: tuple[str, ...], **more: Any) -> None:
        def read(text: str) -> str:
            spelling = "".join(filter(str.isalnum, text.lower()))
            return next((word for word in words if word.replace("_", "") == spelling), text)

        self.add_argument(flag, type=read, choices=words, **more)

    def model(self) -> None:
        self.add_argument(
            "source",
            metavar="MODEL",
            help="a transformers config.json; or FILE.py:FUNCTION or MODULE:FUNCTION, where the function "
            "returns a module and one batch of its inputs",
        )


def _hardware_options(parser: Parser) -> None:
    parser.description = (
        "Measures collectives, matrix products and their overlap. On a cluster, start it on every node with "
        "`torchrun --nnodes N --nproc-per-node G ... --no-python shardwright profile hardware`."
    )
    parser.count("--ranks", 256, None, "start N ranks on this machine, in place of torchrun")
    parser.word("--backend", ("nccl", "gloo"), help="default: nccl if there is a GPU")
    parser.add_argument(
        "--max-size", metavar="SIZE", help="the largest message (default: 1 GiB on nccl, 32 MiB on gloo)"
    )
    parser.count("--samples", 1000, 15, "readings of each figure")
    parser.count("--timeout", 86400, 300, "seconds to wait for another rank")
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help="default: hardware.json; for Galvatron's files, the folder hardware_configs",
    )
    parser.word("--format", ("shardwright", "galvatron"), help="default: shardwright")


def _model_options(parser: Parser) -> None:
    parser.description = "Finds a model's layer types and the time and memory of each."
    parser.model()
    parser.word(
        "--device",
        ("cuda", "cpu", "none"),
        help="measure on cuda or cpu, or derive from shapes with none (default: cuda, else none)",
    )
    parser.count("--sequence", 2**24, None, "tokens per sample of a config (default: its limit, up to 4096)")
    precisions = ("bf16", "fp16", "amp_bf16", "amp_fp16", "fp32")
    parser.word("--precision", precisions, default="bf16", help="default: bf16")
    parser.count("--samples", 1000, 7, "readings of each time")
    parser.add_argument("-o", "--output", metavar="FILE", default="model.json", help="default: model.json")


def _axes(text: str) -> dict[str, int]:
    found = [re.fullmatch(r"\s*(\w+)\s*=\s*(-1|[1-9]\d{0,5})\s*", part) for part in text.split(",")]
    axes = {match[1]: int(match[2]) for match in found if match and match[1] not in ("device", "timeout")}
    if len(axes) != len(found):
        raise Refusal(f"--mesh is {text!r}; give each axis its own name and a size, as in dp=2,tp=4.")
    return axes


def _verify_options(parser: Parser) -> None:
    parser.description = (
        "Runs one step beside one device's, prints a table by module, and exits with 1 if a module differs. "
        "On a cluster, start it with `torchrun ... --no-python shardwright verify`."
    )
    parser.set_defaults(subject="verify")
    parser.model()
    parser.add_argument(
        "--plan",
        metavar="FILE",
        help="a plan from Plan.save, `shardwright search` or Galvatron, or a JSON dict from globs to "
        "placements (default: the model's tp_plan, else F0 parameters and a split batch)",
    )
    parser.add_argument("--mesh", type=_axes, metavar="AXES", help="such as dp=2,tp=4 (default: one axis)")
    parser.add_argument("--inputs", metavar="PLACEMENTS", help="how the batch is cut, such as S0,R")
    parser.count(
        "--ranks", 256, None, "start N ranks on this machine (default: the plan's or mesh's, else 2)"
    )
    parser.word("--device", ("cuda", "cpu"), help="default: cuda if each rank can have a GPU")
    precisions = ("bf16", "fp16", "amp_bf16", "amp_fp16", "fp32", "fp64")
    parser.word("--precision", precisions, help="default: the model's own")
    parser.count("--batch", 2**16, None, "samples for a config (default: one per rank and micro-batch)")
    parser.count("--sequence", 2**24, None, "tokens per sample of a config (default: up to 128)")
    parser.add_argument("--compile", action="store_true", help="also verify what sw.compile makes of it")
    parser.add_argument("--verdicts", help=argparse.SUPPRESS)


def _parser() -> Parser:
    parser = Parser(prog="shardwright")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", description="Reports versions, and what works in this installation.")
    demo = commands.add_parser("demo", description="Trains a model tensor-parallel, beside one device.")
    demo.count("--ranks", 64, 2, "how many processes to start")
    demo.add_argument("--steps", type=int, help="how many steps to train")
    demo.add_argument("--model", help="a GPT-2 model: a hub name or a folder")
    _verify_options(commands.add_parser("verify"))
    subjects = commands.add_parser("profile").add_subparsers(dest="subject", required=True)
    _hardware_options(subjects.add_parser("hardware", help="measure collectives and matrix products"))
    _model_options(subjects.add_parser("model", help="measure or derive the time and memory of layers"))
    return parser


def _demo(options: argparse.Namespace) -> NoReturn:
    if options.model and importlib.util.find_spec("transformers") is None:
        raise Refusal("--model needs transformers. Run `pip install transformers`.")
    given = {"--steps": options.steps, "--model": options.model}
    become_torchrun(
        options.ranks, "shardwright.demo", [f"{k}={v}" for k, v in given.items() if v is not None]
    )


def main() -> None:
    try:
        options = _parser().parse_args()
        if options.command == "doctor":
            sys.exit(doctor.main())
        if problem := doctor.import_problem():
            raise Refusal(problem)
        if options.command == "demo":
            _demo(options)
        importlib.import_module(f"shardwright_cli.{options.subject}").main(options)
    except Refusal as refusal:
        sys.exit(f"shardwright: {refusal}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
