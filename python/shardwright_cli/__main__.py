"""`shardwright doctor` and `shardwright demo`. Both start even if torch or the plugin does not load."""

import argparse
import importlib.util
import os
import sys

from . import doctor


def demo(ranks: int, arguments: list[str]) -> None:
    """Becomes torchrun, over loopback."""
    module = "shardwright.demo"
    if importlib.util.find_spec("transformers") is None:
        print("transformers is not installed, so a small built-in model stands in for GPT-2.", flush=True)
        module = "shardwright_cli.small_demo"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    launch = [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", "-m", module, *arguments]
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *launch])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="shardwright",
        epilog="The planner's commands exist only in a build with nlohmann/json.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", description="Reports versions, and what works in this installation.")
    training = commands.add_parser("demo", description="Trains a model tensor-parallel, beside one device.")
    training.add_argument("--ranks", type=int, default=2, help="how many processes to start (2)")
    training.add_argument("--steps", type=int, help="how many steps to train")
    training.add_argument("--model", help="a GPT-2 model: a hub name or a folder")
    options = parser.parse_args()
    if options.command == "doctor":
        sys.exit(doctor.main())
    if not 1 <= options.ranks <= 64:
        training.error("--ranks must be from 1 to 64")
    if options.model and importlib.util.find_spec("transformers") is None:
        training.error("--model needs transformers: pip install transformers")
    if problem := doctor.import_problem():
        sys.exit(f"shardwright: {problem}")
    given = {"--steps": options.steps, "--model": options.model}
    demo(options.ranks, [f"{flag}={value}" for flag, value in given.items() if value is not None])


if __name__ == "__main__":
    main()
