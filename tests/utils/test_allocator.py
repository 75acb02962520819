"""Tuning of glibc's allocator."""

import platform
import subprocess
import sys

import pytest

BLOCK_BYTES = 2**28
PROGRAM = f"""
import psutil, torch
from ppl_meta.utils.allocator import retain_freed_memory

def print_resident_bytes():
    print(psutil.Process().memory_info().rss)

with retain_freed_memory(torch.device("cpu")):
    torch.ones({BLOCK_BYTES}, dtype=torch.uint8)
    print_resident_bytes()
print_resident_bytes()
torch.ones({BLOCK_BYTES}, dtype=torch.uint8)
print_resident_bytes()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_memory_is_retained_only_inside_context():
    # A new process, because the result depends on the arena and free lists that earlier tests leave.
    output = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True
    ).stdout
    during, after, after_second_block = map(int, output.split())
    assert during - after > 0.8 * BLOCK_BYTES > after_second_block - after
