"""Runs the C++ program shardwright-run-rank in this process, since some simulated operators are in Python."""

import ctypes
import os
import sys

import torch

from . import BUILD

if __name__ == "__main__":
    torch.cuda.init()
    words = [os.fsencode(word) for word in sys.argv]
    program = ctypes.CDLL(str(BUILD / "libsimgpu_run_rank.so"))
    sys.exit(program.main(len(words), (ctypes.c_char_p * len(words))(*words)))
