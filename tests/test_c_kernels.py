"""The C kernels against their torch twins, at each width of vector that this processor can run."""

import os
import shutil
from functools import cache

import pytest
import torch
from kernel_cases import ATTENTION, CHOICES, ROWS, attention_case, check_attention, check_choice
from tiny import SMALL, assert_same, logits_of, make_model, random_ids

from inf_llm import patch_hf
from inf_llm.cache.allocators import HOST
from inf_llm.kernels import backend, choice_c, compiler, spans_c
from inf_llm.kernels.calls import Call
from inf_llm.linears import floats as linear

COMPILERS = {}
needs_compiler = pytest.mark.skipif(not shutil.which(os.environ.get("CC", "cc").split()[0]), reason="no C compiler")


@pytest.fixture(params=["-march=native", "-mno-avx"] if os.uname().machine == "x86_64" else ["-march=native"])
def only_c(request, monkeypatch):
    """No twin can stand in."""
    monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, request.param))
    for module in (spans_c, choice_c):
        monkeypatch.setattr(module, "twin", None)
        monkeypatch.setattr(
            module, "compiled", COMPILERS.setdefault(request.param, cache(compiler.compiled.__wrapped__))
        )


@needs_compiler
@pytest.mark.parametrize("shape", [*ATTENTION, (8, 20, 7, torch.float32, dict(window=600))], ids=str)
@pytest.mark.parametrize("rows", [*ROWS, [(1, 1031), (1, 63)], [(37, 37), (130, 711)]], ids=str)
def test_attention(only_c, shape, rows):
    check_attention(backend.C, HOST, torch.float32, *shape, rows)


@needs_compiler
@pytest.mark.parametrize("shape", CHOICES, ids=str)
@pytest.mark.parametrize("shortlist", [9, 999])
def test_choice(only_c, shape, shortlist):
    check_choice(backend.C, HOST, torch.float32, *shape, shortlist, tokens=37, count=300)


@needs_compiler
def test_spans_that_do_not_fit_are_refused():
    q, table, *rest = attention_case(HOST, torch.float32, *ATTENTION[0], ROWS[0])
    for wrong in ((q[1:], table), (q, table + 9999), (q, table[..., :2]), (q[:, 1:], table)):
        with pytest.raises(ValueError, match="do not fit"):
            spans_c.attend_near(*wrong, *rest)


@needs_compiler
@pytest.mark.parametrize("shape", [(48,), (1, 1, 48), (7, 1, 48), (2, 4, 48)], ids=str)
def test_linear(shape, monkeypatch):
    monkeypatch.delattr(linear, "_in_slices")
    x, weight, bias = torch.randn(*shape, 2)[..., 0], torch.randn(20, 48), torch.randn(20)
    assert_same(linear._for_few(x, weight, bias), x @ weight.T + bias)


@needs_compiler
def test_the_kernels_build_with_no_openmp(tmp_path, monkeypatch):
    script = tmp_path / "cc"
    script.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec cc "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    assert not compiler.build("linear.c").has_threads
    for module in (spans_c, choice_c):
        monkeypatch.setattr(module, "twin", None)
        monkeypatch.setattr(module, "compiled", cache(compiler.compiled.__wrapped__))
    check_attention(backend.C, HOST, torch.float32, *ATTENTION[0], ROWS[1])
    check_choice(backend.C, HOST, torch.float32, *CHOICES[0], 9, tokens=5, count=60)


def test_a_windows_compilers_path_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(compiler.platform, "system", lambda: "Windows")
    monkeypatch.setenv("CC", r'"C:\Program Files\LLVM\clang.exe" -IC:\include')
    assert compiler.compiler_command() == [r"C:\Program Files\LLVM\clang.exe", r"-IC:\include"]


def test_without_a_compiler_the_twins_run(monkeypatch):
    expected = logits_of(patch_hf(make_model(), **SMALL, fattn=False), random_ids(200))
    monkeypatch.setenv("CC", "no-such-compiler")
    for module in (spans_c, choice_c):
        monkeypatch.setattr(module, "compiled", cache(compiler.compiled.__wrapped__))
    assert torch.equal(logits_of(patch_hf(make_model(), **SMALL), random_ids(200)), expected)


@pytest.mark.parametrize("slip", [{"x": torch.ones(1, dtype=torch.float16)}, {"x": 7}, {"stray": 1}])
def test_arguments_that_do_not_fit_the_source_are_refused(slip):
    tensors = dict.fromkeys(("x", "weight", "out"), torch.ones(1))
    sound = tensors | dict.fromkeys(("tokens", "inputs", "outputs", "threads"), 1)
    assert len(Call("linear.c").pack(**sound)) == 7 * 8
    with pytest.raises(TypeError, match=r"linear\.c"):
        Call("linear.c").pack(**sound | slip)
