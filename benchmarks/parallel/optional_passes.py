"""The passes that are off by default, each beside the same compiled model without it."""

import copy
import functools

import torch
import torch.distributed as dist
from llama import PLAN, Decoder
from measure import Step, check_agreement, race, report, start
from tensor_parallel import decode

import shardwright as sw

WIDTH = 256


def main() -> None:
    mesh = start()
    whole = Decoder(WIDTH).to(mesh.device_type)
    for option, tokens, repeats in (("merge_products", (1, 1), 10), ("chunk_products", (32, 128), 1)):
        batch = torch.randn(*tokens, WIDTH).to(mesh.device_type)
        steps: dict[str, Step] = {}
        for name, on in (("without it", False), ("compiled", True)):
            model = sw.parallelize(copy.deepcopy(whole), mesh, PLAN)
            steps[name] = functools.partial(decode, sw.compile(model, True, **{option: on}), batch)
        check_agreement(steps)
        report(f"Llama of width {WIDTH}, forward with {option}", race(steps, repeats), "without it")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
