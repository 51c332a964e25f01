"""A failure leaves every context as it was, and what works on a stock model works on a patched one."""

import copy
import os
import random
import subprocess
import sys

import pytest
import torch
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, make_tokenizer, measured, random_ids
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from inf_llm import GreedySearch, cache_stats, context_managers, patch_hf
from inf_llm.cache import layer
from inf_llm.hf import calibration
from inf_llm.kernels.compiler import compiled
from inf_llm.search.heads import Head

TIERS = {
    "full": {},
    "index": dict(memory="index"),
    "skim": dict(memory="skim"),
    "offload": dict(offload=True, block_dtype="int8", max_cached_block=4),
}
_WRITES = ("copy_", "index_put_")


@pytest.fixture(autouse=True)
def _few_heads(monkeypatch):
    monkeypatch.setattr(calibration, "calibrate", lambda reader: measured([Head(0, 1)]))
    monkeypatch.setattr(calibration, "calibrate_requests", lambda reader, last: measured([Head(0, 0)]))


class Faults(TorchDispatchMode):
    """Names each allocation and operator, and fails at the one with the number `at`."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.names = at, []

    def reach(self, name):
        self.names.append(name)
        if len(self.names) - 1 == self.at:
            raise MemoryError if name == "allocate" else KeyboardInterrupt

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.reach(func.__name__.partition(".")[0])
        return func(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # A finaliser may shrink the pool.
@pytest.mark.parametrize("tier", TIERS)
def test_a_failure_anywhere_leaves_older_contexts_as_they_were(monkeypatch, tmp_path, tier):
    active, in_memory = [], layer.in_memory

    def failing(*where):
        allocate = in_memory(*where)
        return lambda *what: [faults.reach("allocate") for faults in active].clear() or allocate(*what)

    monkeypatch.setattr(layer, "in_memory", failing)
    tokenizer, model = make_tokenizer(), make_model(num_hidden_layers=1)
    searcher = GreedySearch(patch_hf(model, **SMALL, **TIERS[tier], tokenizer=tokenizer), tokenizer)

    def scores(context):
        return searcher.score(input_ids=[[5, 6, 7]], start=0, context=context)

    def attempt(faults):
        """A prefill that grows the pool, decoding, a crop and a save."""
        older = searcher.prefill(input_ids=random_ids(90))
        active[:] = [faults]
        try:
            with faults:
                newer = searcher.prefill(input_ids=random_ids(150, 1), context=older)
                searcher.generate(input_ids=[[]], context=newer, max_new_tokens=2)
                searcher.save_context(newer.head(100), tmp_path / "context")
        except (MemoryError, KeyboardInterrupt):
            pass
        active.clear()
        return older

    attempt(Faults())  # Calibrates.
    expected, rng = scores(attempt(whole := Faults())), random.Random(0)
    places = [[at for at, name in enumerate(whole.names) if name in names] for names in (["allocate"], _WRITES)]
    chosen = [*places[0], *rng.sample(places[1], min(len(places[1]), 25)), *rng.sample(range(len(whole.names)), 10)]
    for at in range(len(whole.names)) if os.environ.get("INF_LLM_EVERY_FAULT") else chosen:
        assert scores(attempt(Faults(at))) == expected, whole.names[at]


def test_a_prompt_that_fails_leaves_its_own_cache_as_it_was(model):
    cache, first, second = DynamicCache(), random_ids(100), random_ids(200, 1)
    logits_of(model, first, **cache_kwarg(model, cache))
    expected = logits_of(model, second, **cache_kwarg(model, copy.deepcopy(cache)))
    with pytest.raises(KeyboardInterrupt), Faults(300):
        logits_of(model, second, **cache_kwarg(model, cache))
    assert_same(logits_of(model, second, **cache_kwarg(model, cache)), expected)


def test_a_child_process_is_refused_its_parents_files(tmp_path):
    searcher = GreedySearch(patch_hf(make_model(), **SMALL, offload_dir=tmp_path), make_tokenizer())
    context = searcher.prefill("a long text to read. " * 9)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="parent process"):
        patch.setattr(os, "getpid", lambda: -1)
        searcher.score([" So"], context=context)


def test_a_row_that_is_selected_twice_by_two_names_is_forked(stock, model):
    def after(model):
        cache = DynamicCache()
        model(torch.tensor([random_ids(20), random_ids(20, 1)]), **cache_kwarg(model, cache))
        cache.batch_select_indices(torch.tensor([-1, 1]))
        return model(torch.tensor([[5, 6], [7, 8]]), **cache_kwarg(model, cache)).logits

    assert_same(after(model), after(stock))


@pytest.mark.parametrize("tier", TIERS)
def test_a_cache_from_inference_mode_works_outside_it(tier):
    model, results = patch_hf(make_model(), **SMALL, **TIERS[tier]), []
    for mode in (torch.inference_mode, torch.no_grad):
        cache = DynamicCache()
        with mode():
            logits_of(model, random_ids(150), logits_to_keep=1, **cache_kwarg(model, cache))
        with torch.enable_grad():
            results.append(torch.cat([logits_of(model, ids, **cache_kwarg(model, cache)) for ids in ([5], [6, 7])]))
    assert_same(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("settings", [{}, dict(memory="skim"), dict(repr_topk=2)], ids=str)
def test_torchs_default_dtype_changes_nothing(tokenizer, dtype, settings):
    def tokens(model):
        searcher = GreedySearch(patch_hf(model, **SMALL, **settings, tokenizer=tokenizer), tokenizer)
        return [piece.token for piece in searcher.stream(input_ids=[random_ids(150)], max_new_tokens=20)]

    model, expected = make_model(), tokens(make_model())
    torch.set_default_dtype(dtype)
    try:
        assert tokens(model) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_saved_model_runs_in_a_new_process(model, tmp_path):
    ids = torch.tensor([random_ids(100)])
    torch.save((model, ids, model(ids).logits), tmp_path / "model")
    code = "import sys, torch; model, ids, logits = torch.load(sys.argv[1], weights_only=False)\n"
    code += "torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=0)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "model"]).returncode == 0


def test_gradients_flow_through_a_recurrent_model_past_one_pass(monkeypatch):
    monkeypatch.setattr("inf_llm.hf.forward.MAX_PASS_TOKENS", 32)
    gradients, ids = [], torch.tensor([random_ids(60)])
    for model in (patch_hf(make_model("qwen3_5_text"), **SMALL), make_model("qwen3_5_text")):
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_same(*gradients)


def test_a_compiler_of_cpp_serves_and_one_that_fails_is_named(monkeypatch, caplog):
    for compiler, works in (("g++", True), ("false", False)):
        monkeypatch.setenv("CC", compiler)
        assert (compiled.__wrapped__("linear.c") is not None, "cannot be compiled" in caplog.text) == (works, not works)


def test_context_managers_are_reached_from_a_cache_and_leave_it_alone(model):
    cache = DynamicCache()
    model(**left_pad([random_ids(100), random_ids(40)]), **cache_kwarg(model, cache))
    long, short = context_managers(cache)
    assert [(each.num_tokens, each.num_blocks) for each in (long[1], short[0])] == [(100, 8), (40, 1)]
    long[0].truncate(50)
    assert (long[1].num_tokens, cache_stats(cache)[0].tokens) == (50, 100)
