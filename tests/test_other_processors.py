"""Each route of the C kernels, whatever this machine has.

Some need Debian's gcc-aarch64-linux-gnu, qemu-user and libsimde-dev.
"""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from emulation import emulated
from kernel_cases import ATTENTION, CHOICES, ROWS, check_attention, check_choice
from tiny import assert_same

from inf_llm.cache.allocators import HOST
from inf_llm.kernels import backend, choice_c, compiler, quantized, quantized_c, spans_c
from inf_llm.linears import floats

ARM = ["aarch64-linux-gnu-gcc", "-static"]
QEMU = ["qemu-aarch64", "-cpu", "max"]
on_arm = pytest.mark.skipif(not (shutil.which(ARM[0]) and shutil.which(QEMU[0])), reason="no emulator of aarch64")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
with_simde = pytest.mark.skipif(not Path("/usr/include/simde").exists(), reason="no SIMDe")

# SIMDe gives Intel's instructions in plain C.
SIMDE = """
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512/dpbusd.h>
#define __m256i simde__m256i
#define __m512i simde__m512i
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
"""
ROUTES = [
    pytest.param(["cc", "-mno-avx"], (), id="portable", marks=on_x86),
    pytest.param(["cc", "-mavx2", "-mfma"], (), id="AVX2", marks=on_x86),
    pytest.param(["cc", "-mavx2", "-mfma", "-D__AVXVNNI__"], (), id="AVX-VNNI", marks=[on_x86, with_simde]),
    pytest.param(
        ["cc", "-mavx2", "-mfma", "-D__AVX512F__", "-D__AVX512VNNI__"], (), id="AVX-512", marks=[on_x86, with_simde]
    ),
    pytest.param([*ARM, "-march=armv8-a"], QEMU, id="NEON", marks=on_arm),
    pytest.param([*ARM, "-march=armv8.2-a+dotprod"], QEMU, id="NEON-dotprod", marks=on_arm),
]


@pytest.mark.parametrize(("command", "runner"), ROUTES)
@pytest.mark.parametrize("bits", [8, 4])
def test_every_route_multiplies_integers_alike(command, runner, bits, monkeypatch, tmp_path):
    torch.manual_seed(0)
    matrix, x = torch.randn(37, 200) / 9, torch.randn(11, 200)
    matrix[:2], x[:2] = torch.tensor([[1.0], [-1.0]]), torch.tensor([[1.0], [-1.0]])  # The largest sums.
    matrix[:2, ::64] = 0
    weight = quantized.pack(matrix, bits)
    if "VNNI" in command[-1]:
        (tmp_path / "immintrin.h").write_text(SIMDE)
        command = [*command, "-Wno-psabi", f"-I{tmp_path}"]
    monkeypatch.setattr(quantized_c, "compiled", emulated(monkeypatch, tmp_path, command, runner))
    together = quantized_c.product(x, weight)
    torch.testing.assert_close(together, quantized.product(quantized.rounded(x), weight), atol=1e-4, rtol=1e-5)
    assert torch.equal(together[2:5], quantized_c.product(x[2:5], weight))


@on_x86
@pytest.mark.parametrize("processor", ["icelake-server", "skylake-avx512", "alderlake"])
def test_the_real_instructions_compile(processor):
    source = Path(compiler.__file__).with_name("quantized.c")
    code = subprocess.check_output(["cc", "-O2", f"-march={processor}", "-DBITS=8", "-S", "-o-", source], text=True)
    assert ("vpmaddubsw" if processor == "skylake-avx512" else "vpdpbusd") in code


@on_arm
def test_attention_and_its_choice_on_arm(monkeypatch, tmp_path):
    compiled = emulated(monkeypatch, tmp_path, ARM, QEMU)
    for module, twin in ((spans_c, "twin"), (choice_c, "twin"), (floats, "_in_slices")):
        monkeypatch.setattr(module, twin, None)
        monkeypatch.setattr(module, "compiled", compiled)
    for attention, choice in zip(ATTENTION[:3], CHOICES, strict=False):
        check_attention(backend.C, HOST, torch.float32, *attention, ROWS[1])
        check_choice(backend.C, HOST, torch.float32, *choice, 9, tokens=5, count=60)
    x, weight = torch.randn(5, 48), torch.randn(20, 48)
    assert_same(floats._for_few(x, weight, None), x @ weight.T)
