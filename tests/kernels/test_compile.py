"""Every GPU kernel compiles for Ampere and Hopper, which needs no GPU."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")
from puremoe.kernels.runtime import nvrtc

TRITON = {"build_table", "plain", "activate", "pull_back", "outer", "squares", "push_forward"}
CUDA = {"top_k", "route", "logits_gradient", "count_chunks", "place", "philox"}
CUDA |= {"check_ids", "group_offsets", "expert_sums", "add_bias_dots"}
CUDA |= {"sum_chunks", "finish_means", "mean_gradient", "sketch", "compare_with_sketch"}
CUDA |= {"gather", "combine", "row_dot", "fill_spare", "unpack", "clear_unless"}
CUDA |= {"gate_logits", "gate_gradient", "gate_input_gradient"}
CUDA |= {"momentum"}
HOPPER = {"prepare", "product", "thin_product", "merge_groups", "merge_rows"}
HOPPER |= {"transpose_rows", "matrix_squares", "normalise", "symmetric_product"}
FP8 = {"by_row", "level", "take", "transpose_weights"}


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "shared_kib"), [(80, 99), (90, 227)])  # sm_86 has only 99.
def test_the_layers_kernels_compile(arch, shared_kib):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.offline", str(arch), str(shared_kib)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    names, shared = zip(*json.loads(result.stdout), strict=True)
    assert set(names) == TRITON | CUDA | (HOPPER | FP8 if arch == 90 else set())
    assert max(shared) <= shared_kib * 1024


def test_every_kernel_of_a_program_awaits_the_previous_one():
    alone = "adam.cu", "random.cu"  # These are never started early.
    sources = "".join(f.read_text() for f in nvrtc.SOURCES.glob("*.cu*") if f.name not in alone)
    kernels = re.findall(r"__global__.*?\n}\n", sources, re.DOTALL)
    assert len(kernels) == len(CUDA | HOPPER) - 1  # Less philox.
    assert all("await_previous_kernel();" in kernel for kernel in kernels)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PUREMOE_CACHE", str(tmp_path))
    return tmp_path


def build():
    return nvrtc.cubin("random.cu", (), (8, 0))


def test_ranks_that_start_together_leave_one_whole_file(cache, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        codes = list(pool.map(lambda _: build(), range(4)))
    assert len(list(cache.iterdir())) == 1
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert set(codes) == {build()}


def test_a_damaged_cache_entry_is_rebuilt(cache):
    code = build()
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert build() == code


def test_an_unwritable_cache_is_no_error(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("PUREMOE_CACHE", str(cache / "file" / "below"))
    assert build().startswith(b"\x7fELF")


def test_a_failed_compilation_shows_the_log(cache):
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        nvrtc.cubin("route.cu", ("VALUE=nonsense", "SHARE=1"), (8, 0))
