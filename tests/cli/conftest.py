import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", str(Path(sys.executable).with_name("shardwright")))


class Shell:
    """Runs the `shardwright` command in a folder of the test's own."""

    command = COMMAND

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, document):
        (self.folder / name).write_text(json.dumps(document))
        return name

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def start(self, *words, launcher=(), **environment):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | environment
        command = [*launcher, self.command, *map(str, words)]
        return subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=300
        )

    def run(self, *words, **options):
        done = self.start(*words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *words):
        return json.loads(self.run(*words, "--json"))

    def refuses(self, *words, **options):
        done = self.start(*words, **options)
        assert done.returncode == 1 and not done.stdout and "Traceback" not in done.stderr, done.stderr
        return done.stderr


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="module")
def module_shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("command"))


@pytest.fixture
def config():
    return {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }


@pytest.fixture
def problem(shell):
    """A problem in Galvatron's terms, with made-up profiles beside it."""

    def by_degree(mb):
        return {str(degree): mb / degree for degree in (1, 2, 4, 8)}

    def other(states):
        return {"2048": {"model_states": by_degree(states), "activation": by_degree(300)}}

    layer = {"parameter_size": 800, "tp_activation_per_bsz_dict": by_degree(400) | {"checkpoint": 16}}
    profiles = {
        "computation": {"layertype_0_bsz1_seq2048": 5, "layertype_other_bsz1_seq2048": 4},
        "memory": {
            "layertype_0_sp": {"2048": layer},
            "other_memory_pp_off_sp": other(4000),
            "other_memory_pp_on_first_sp": other(2000),
            "other_memory_pp_on_last_sp": other(2000),
        },
        "allreduce": {f"allreduce_size_{n}_consec_{adjacent}": 150 for n in (2, 4, 8) for adjacent in (0, 1)},
        "p2p": {f"pp_size_{n}": 120 for n in (2, 4, 8)},
        "sp_time": {
            f"{kind}_size_{n}_{2**power}MB_time": 0.05 + 2**power / 100
            for kind in ("allreduce", "all2all")
            for n in (2, 4, 8)
            for power in range(8)
        },
        "overlap": {"overlap_coe": 1.1},
    }
    return {
        "profiles": {name: shell.write(f"{name}.json", profile) for name, profile in profiles.items()},
        "model": {"num_layers": 24, "hidden_size": 4096, "seq_length": 2048},
        "num_nodes": 1,
        "num_gpus_per_node": 8,
        "memory_constraint_gb": 20,
        "batch": {"settle_bsz": 32, "settle_chunk": -1},
        "flags": {
            "time_profile_mode": "static",
            "memory_profile_mode": "static",
            "mixed_precision": "bf16",
            "default_dp_type": "zero2",
            "pipeline_type": "pipedream_flush",
            "async_grad_reduce": True,
            "sequence_parallel": True,
        },
    }
