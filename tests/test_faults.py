"""A failure leaves every context as it was, and what works on a stock model works on a patched one."""

import copy
import os
import queue
import random
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, make_tokenizer, measured, random_ids
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from inf_llm import GreedySearch, cache_stats, context_managers, patch_hf
from inf_llm.apps.server.engine import Engine, Job, Limits
from inf_llm.cache import layer
from inf_llm.generation.request import Request
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.heads import calibration
from inf_llm.hf.patching.runner import Runner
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

    def __init__(self, at=None, error=KeyboardInterrupt):
        super().__init__()
        self.at, self.error, self.names = at, error, []

    def reach(self, name):
        self.names.append(name)
        if len(self.names) - 1 == self.at:
            raise MemoryError if name == "allocate" else self.error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.reach(func.__name__.partition(".")[0])
        return func(*args, **kwargs or {})


def failing_allocations(monkeypatch):
    """A list for the Faults that pools' allocations report to."""
    active = []

    def watched(allocator):
        def allocate(inner, *what):
            for faults in active:
                faults.reach("allocate")
            return inner(*what)

        return lambda *where: partial(allocate, allocator(*where))

    monkeypatch.setattr(layer, "in_memory", watched(layer.in_memory))
    monkeypatch.setattr(layer, "in_folder", watched(layer.in_folder))
    return active


@contextmanager
def running(active, faults):
    active.append(faults)
    try:
        with faults:
            yield
    finally:
        active.clear()


def places_to_fail(names, writes, others):
    """Every allocation, and a seeded sample of the rest. With INF_LLM_EVERY_FAULT set, everywhere."""
    everywhere, rng = range(len(names)), random.Random(0)
    if os.environ.get("INF_LLM_EVERY_FAULT"):
        return everywhere
    writing = [at for at in everywhere if names[at] in _WRITES]
    allocating = [at for at in everywhere if names[at] == "allocate"]
    return [*allocating, *rng.sample(writing, min(len(writing), writes)), *rng.sample(everywhere, others)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # A finaliser may shrink the pool.
@pytest.mark.parametrize("tier", [*TIERS, "disk"])
def test_a_failure_anywhere_leaves_older_contexts_as_they_were(monkeypatch, tmp_path, tier):
    active, settings = failing_allocations(monkeypatch), TIERS.get(tier, dict(offload_dir=tmp_path))
    tokenizer, model = make_tokenizer(), make_model(num_hidden_layers=1)
    searcher = GreedySearch(patch_hf(model, **SMALL, **settings, tokenizer=tokenizer), tokenizer)

    def scores(context):
        return searcher.score(input_ids=[[5, 6, 7]], start=0, context=context)

    def attempt(faults):
        """A prefill that grows the pool, decoding in two forks, a crop and a save."""
        older = searcher.prefill(input_ids=random_ids(90))
        with suppress(MemoryError, KeyboardInterrupt), running(active, faults):
            newer = searcher.prefill(input_ids=random_ids(150, 1), context=older)
            searcher.generate(input_ids=[[], [5]], context=newer, max_new_tokens=2)
            searcher.save_context(newer.head(100), tmp_path / "context")
        return older

    attempt(Faults())  # Calibrates.
    expected = scores(attempt(whole := Faults()))
    for at in places_to_fail(whole.names, writes=20, others=10):
        assert scores(attempt(Faults(at))) == expected, whole.names[at]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("tier", TIERS)
def test_a_read_that_fails_leaves_the_servers_other_rows_as_they_were(monkeypatch, tier):
    active = failing_allocations(monkeypatch)
    tokenizer, model = make_tokenizer(), make_model(num_hidden_layers=1)
    runner, read = Runner(patch_hf(model, **SMALL, **TIERS[tier], tokenizer=tokenizer)), RunningBatch.read

    def read_with_faults(batch, rows):
        if all(row.request.top is not None for row in rows):
            return read(batch, rows)
        with running(active, faults):
            return read(batch, rows)

    def bystanders_scores():
        """It is replying while the other's prompt grows the pool."""
        engine, events = Engine(runner, tokenizer, Limits(4, 4, 1000, 1000, 2**20), 1024), queue.Queue()

        def emit(event):
            if event.job.scores_sent == 1:
                engine.submit([Job(0, Request(prompt=random_ids(240, 1)), events.put)])
            events.put(event)

        engine.submit(
            [bystander := Job(0, Request(prompt=random_ids(90), max_new_tokens=12, ignores_eos=True, top=0), emit)]
        )
        received = [events.get(timeout=8) for _ in range(13)]
        engine.stop()
        return [event.scores for event in received if getattr(event, "job", None) is bystander], len(faults.names)

    monkeypatch.setattr(RunningBatch, "read", read_with_faults)
    for _ in range(2):  # The first calibrates.
        faults = Faults(error=MemoryError)
        expected, _ = bystanders_scores()
    for at in places_to_fail(faults.names, writes=6, others=6):
        faults = Faults(at, MemoryError)
        scores, reached = bystanders_scores()
        assert reached > at
        assert scores == expected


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
    monkeypatch.setattr("inf_llm.hf.patching.forward.MAX_PASS_TOKENS", 32)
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
