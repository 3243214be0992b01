"""The installed package as users meet it: its commands, its CMake package, and the example loop."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
from tiny import on_first_rank, transformer

import shardwright as sw

HERE = Path(__file__).parent
COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", str(Path(sys.executable).with_name("shardwright")))


def run(*command, status=0, **environment):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def with_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def test_the_doctor_reports_versions_and_a_working_plugin():
    report = run(COMMAND, "doctor")
    assert re.search(rf"^torch +{re.escape(torch.__version__.split('+')[0])}", report, re.MULTILINE)
    assert re.search(r"^plugin +works", report, re.MULTILINE)


def test_the_doctor_and_the_demo_explain_a_broken_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a library is missing')")
    report = run(COMMAND, "doctor", status=1, **with_path(tmp_path))
    assert re.search(r"^plugin +BROKEN: a library is missing", report, re.MULTILINE)
    assert "Traceback" not in report + run(COMMAND, "demo", status=1, **with_path(tmp_path))


def test_the_demo_needs_nothing_but_torch(tmp_path):
    hidden = "import sys\nsys.modules.update(transformers=None, numpy=None, safetensors=None)"
    (tmp_path / "sitecustomize.py").write_text(hidden)
    output = run(COMMAND, "demo", "--steps", 3, **with_path(tmp_path))
    rows = [tuple(map(float, row)) for row in re.findall(r"^ +\d +([\d.]+) +([\d.]+)", output, re.MULTILINE)]
    assert len(rows) == 3
    assert rows[-1][0] == pytest.approx(rows[-1][1], abs=1e-3)
    assert rows[-1][0] < rows[0][0]


def test_a_cpp_program_finds_the_package(tmp_path):
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    run(cmake, "-S", HERE / "consumer", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={sw.cmake_prefix_path()}")
    run(cmake, "--build", tmp_path)
    assert run(tmp_path / "consumer").strip() == "float32[5,8@tp] [5, 2] 30"


def finetune(mesh, folder, out, tp, steps):
    import tokenizers
    import transformers

    def write_model():
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(k): k for k in range(67)}, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "start")
        transformer(num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(folder / "start")
        (folder / "text").write_text(" ".join(str(k * k % 67) for k in range(400)))

    on_first_rank(write_model)
    options = {
        "model": folder / "start",
        "text": folder / "text",
        "out": folder / out,
        "tp": tp,
        "steps": steps,
    }
    sys.argv[1:] = ["--length=8", *(f"--{name}={value}" for name, value in options.items())]
    with (folder / f"{out}{torch.distributed.get_rank()}.log").open("a") as sys.stdout:
        ranks.load(HERE.parents[1] / "python_examples" / "finetune.py").main()
    sys.stdout = sys.__stdout__


@pytest.mark.gpu
def test_the_example_loop_on_gpus_matches_the_cpu(tmp_path):
    pytest.importorskip("transformers")
    losses = []
    for device, size in (("cpu", 1), ("cuda", 2)):
        assert not ranks.job(finetune, size, device=device, folder=tmp_path, out=device, tp=1, steps=4)
        log = (tmp_path / f"{device}0.log").read_text()
        losses.append(list(map(float, re.findall(r": loss ([\d.]+)", log))))
    assert len(losses[0]) == 4
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)


def test_the_example_loop_resumes_on_other_ranks(tmp_path):
    pytest.importorskip("transformers")
    for size, out, tp, steps in ((1, "unbroken", 1, 4), (2, "resumed", 2, 2), (3, "resumed", 1, 4)):
        assert not ranks.job(finetune, size, folder=tmp_path, out=out, tp=tp, steps=steps)
    unbroken, resumed = ((tmp_path / f"{out}0.log").read_text() for out in ("unbroken", "resumed"))
    assert "resumed after step 2" in resumed
    losses = [list(map(float, re.findall(r": loss ([\d.]+)", log))) for log in (unbroken, resumed)]
    assert len(losses[0]) == 4
    assert losses[1] == pytest.approx(losses[0], abs=2e-4)
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
