"""The kernels, compiled ahead of time with the options that their launchers choose. Needs no GPU."""

import re
import subprocess

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from inf_llm.kernels.attention import Geometry
from inf_llm.kernels.choice_triton import (
    SHORTLIST_OPTIONS,
    estimate_kernel,
    estimate_options,
    mass_kernel,
    mass_options,
    shortlist_kernel,
    take_kernel,
    take_options,
)
from inf_llm.kernels.overflow_triton import collect_kernel, collect_options
from inf_llm.kernels.quantized_triton import product_kernel, product_options
from inf_llm.kernels.spans_triton import LAUNCH_OPTIONS, attention_kernel, attention_options, join_kernel, join_options

NAMES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
# The tiles are tuned on Triton 3.9. A CUDA build of torch brings its own release, which may spill a few registers.
MAX_SPILLED_BYTES = 0 if triton.__version__.startswith("3.9.") else 16
CASES = [
    *((head_dim, torch.bfloat16, False) for head_dim in (64, 128, 256)),
    (128, torch.float16, True),
    (64, torch.float32, False),
]
pytestmark = [
    pytest.mark.parametrize("arch", [80, 90]),
    pytest.mark.parametrize(("head_dim", "dtype", "int8"), CASES, ids=str),
]


def assert_compiles_well(kernel, types, options, arch, tmp_path, may_spill=0):
    launch = {name: options.pop(name) for name in ("num_warps", *LAUNCH_OPTIONS) if name in options}
    signature = {name: "constexpr" if name in options else types.get(name, "i32") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    compiled = triton.compile(ASTSource(kernel, signature, options, aligned), GPUTarget("cuda", arch, 32), launch)
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
    spilled = int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
    assert compiled.metadata.shared <= 99 * 1024
    assert spilled <= MAX_SPILLED_BYTES + may_spill
    return compiled.asm["ptx"]


@pytest.mark.parametrize("few_queries", [False, True])
def test_attention(head_dim, dtype, int8, few_queries, arch, tmp_path):
    geometry = Geometry(32, 8, head_dim, None, 1.0, softcap=50.0 if head_dim == 256 else None)
    types = dict.fromkeys(("q", "cos", "sin"), NAMES[dtype]) | dict.fromkeys(
        ("keys", "values"), "*i8" if int8 else NAMES[dtype]
    )
    types |= dict(
        key_scales="*fp32",
        value_scales="*fp32",
        table="*i64",
        extents="*i64",
        lse="*fp32",
        scale="fp32",
        softcap="fp32",
    )
    types["out"] = "*fp32" if few_queries else NAMES[dtype]
    options = attention_options(geometry, 64, dtype, int8, few_queries, arch)
    # On sm_80 this tile is worth a small spill: one of half the height computes each logit twice.
    may_spill = 96 if (arch, head_dim, options["TILE_Q"]) == (80, 128, 128) else 0
    ptx = assert_compiles_well(attention_kernel, types, options, arch, tmp_path, may_spill)
    assert re.search(r"mma\.sync|wgmma\.mma_async", ptx)


def test_joining_and_collecting(head_dim, dtype, int8, arch, tmp_path):
    types = dict.fromkeys(("parts", "parts_lse", "near", "near_lse", "lse"), "*fp32") | dict(out=NAMES[dtype])
    assert_compiles_well(join_kernel, types, join_options(512 if int8 else 32, head_dim, not int8), arch, tmp_path)
    types = dict.fromkeys(("plane", "out"), "*i8" if int8 else NAMES[dtype])
    types |= dict.fromkeys(("frames", "slabs", "table"), "*i64")
    ptx = assert_compiles_well(collect_kernel, types, collect_options(8, 64, 32 * head_dim), arch, tmp_path)
    assert not re.search(r"ld\.global\.[bu](8|16|32) ", ptx)


def test_products_with_integers(head_dim, dtype, int8, arch, tmp_path):
    """The cases stand in for few and many tokens, and both widths."""
    types = dict(x=NAMES[dtype], out=NAMES[dtype], words="*i32", factors="*bf16")
    options = product_options(8 if int8 or head_dim == 256 else 4, 1 if head_dim != 128 else 512)
    ptx = assert_compiles_well(product_kernel, types, options, arch, tmp_path)
    assert dtype == torch.float32 or re.search(r"mma\.sync|wgmma\.mma_async", ptx)
    assert not re.search(r"ld\.global\.[bus]8 ", ptx)


def test_choice(head_dim, dtype, int8, arch, tmp_path):
    common = dict(q="*fp32", slots="*i64", out="*fp32")
    types = dict.fromkeys(("cos", "sin", "near", "earlier", "turned", "scores", "masses"), "*fp32")
    types |= dict.fromkeys(("slots", "tokens", "to_measure", "taken"), "*i64")
    types |= dict.fromkeys(("ranks", "places", "numbers"), "*i32")
    types |= dict(q=NAMES[dtype], means="*bf16", variances="*bf16", scale="fp32", reach="fp32")
    assert_compiles_well(shortlist_kernel, types, dict(SHORTLIST_OPTIONS, G=8), arch, tmp_path)
    assert_compiles_well(take_kernel, types, take_options(8, 4), arch, tmp_path)
    assert_compiles_well(estimate_kernel, types, estimate_options(8, 4, head_dim), arch, tmp_path)
    types = dict(keys="*i8", low="*fp32", step="*fp32") if int8 else dict(keys="*u8", low="*fp16", step="*fp16")
    options = mass_options((8, 4, head_dim), 64, 0 if int8 else 4, int8, head_dim == 256)
    assert_compiles_well(mass_kernel, common | types | dict(softcap="fp32"), options, arch, tmp_path)
