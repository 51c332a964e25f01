"""The GPU path, on a simulated device. The same model on the CPU is the oracle."""

import copy
import gc
import threading
from contextlib import nullcontext
from importlib.resources import files

import pytest
import torch
import yaml
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from on_ranks import shorten_calibration
from simulated_gpu import CUDA, SECOND, SimulatedGpu, has_tag
from tiny import SMALL, assert_same, cache_kwarg, left_pad, make_model, random_ids
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from inf_llm import Document, GreedySearch, PieceStore, estimate_memory, patch_hf
from inf_llm.apps.documents.conversation import Conversation
from inf_llm.apps.loading.models import resolve_placement
from inf_llm.apps.loading.placement import resolve_device
from inf_llm.apps.server.engine import Engine, Job, Limits
from inf_llm.generation.pickers import Sampler, greedy
from inf_llm.generation.request import Request
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.patching.runner import Runner
from inf_llm.kernels import attention, backend, choice
from inf_llm.rows.memory import require_room_for
from inf_llm.rows.ways.ladder import ways_for
from inf_llm.run_config import RunConfig

ROWS = [random_ids(300), random_ids(9, 1), random_ids(141, 2)]


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu(monkeypatch)


def on_cpu(family="llama", **settings):
    return patch_hf(make_model(family), **{**SMALL, "index_bits": 4, "fattn": False, **settings})


def on_gpu(gpu, family="llama", **settings):
    model = gpu.load(make_model(family))
    with gpu:
        return patch_hf(model, **{**SMALL, "fattn": False, **settings})


def decode(model, tokenizer, picker=lambda: greedy, on_step=lambda: None, new_tokens=(70, 90, 50)):
    """Each step's logits. The rows join at different times, so they look up at different times."""
    batch, logits = RunningBatch(Runner(model), tokenizer), []
    for ids, count in zip(ROWS, new_tokens, strict=True):
        batch.add([Request(prompt=ids, max_new_tokens=count, min_new_tokens=count, picker=picker())])
        while any(row.unread for row in batch.rows):
            batch.read()
        for _ in range(3):
            batch.decode()
    while batch.rows:
        rows = batch.rows
        batch.decode()
        on_step()
        logits += [row.logits for row in rows]
    return torch.stack(logits).cpu()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma3_text", dict(block_dtype="int8")),
        ("qwen3", dict(type="origin")),
        ("lfm2", dict(reread=0)),
        ("gemma4", dict(reread=0)),
        ("ministral3", dict(reread=0)),
    ],
    ids=str,
)
def test_replayed_steps_give_the_next_tokens_and_wait_only_for_them(gpu, tokenizer, family, settings):
    model, waits = on_gpu(gpu, family, **settings), []
    with gpu:
        actual = decode(model, tokenizer, on_step=lambda: (waits.append(list(gpu.waits)), gpu.waits.clear()))
    torch.testing.assert_close(
        actual, decode(on_cpu(family, **settings), tokenizer), atol=1e-2 * ("block_dtype" in settings) + 1e-4, rtol=0
    )
    assert {kind for step in waits[1:] for kind in step} == {"tolist"}
    assert sum(map(len, waits[1:])) <= len(waits[1:]) + len(ROWS)  # A row's last step fetches its sources too.
    assert gpu.replays > 0.75 * len(waits) > 4 * len(gpu.graphs)


@pytest.mark.parametrize("offload", [False, True])
def test_pieces_come_back_to_the_device(gpu, tokenizer, offload):
    searcher = GreedySearch(on_gpu(gpu, pieces=PieceStore(), offload=offload, index_bits=4), tokenizer)
    with gpu:
        searcher.prefill(input_ids=[5, 6, *ROWS[0]])
        context = searcher.prefill(input_ids=ROWS[0])
        reused, logits = context.stats().tokens_reused, context.logits.cpu()
        del context
    assert reused > 200
    assert_same(logits, GreedySearch(on_cpu(), tokenizer).prefill(input_ids=ROWS[0]).logits)


def test_sampling_stays_on_the_device(gpu, tokenizer):
    def picker():
        return Sampler(0.8, 0.9, 50, seed=1, frequency_penalty=0.1, repetition_penalty=1.1, prompt=[5, 6])

    model, waits = on_gpu(gpu), []
    with gpu:
        actual = decode(model, tokenizer, picker, lambda: waits.append(len(gpu.waits)), (20, 20, 20))
    assert_same(actual, decode(on_cpu(), tokenizer, picker, new_tokens=(20, 20, 20)))
    assert waits[-1] - waits[0] <= len(waits[1:]) + len(ROWS)


@pytest.mark.parametrize("reread", [0, 24])
def test_a_direct_call_waits_only_to_open_a_tail_or_a_view(gpu, reread):
    model, cache = on_gpu(gpu, reread=reread), DynamicCache()
    with gpu:
        ids = torch.tensor([random_ids(148, seed) for seed in range(2)]).to(CUDA)
        gpu.waits.clear()
        for at, piece in enumerate((ids[:, :120], *ids[:, 120:].split(1, 1))):
            model(piece, **cache_kwarg(model, cache))
            if at == 0 or (reread and at == 12):
                gpu.waits.clear()
    assert gpu.waits == []


def generated(model, gpu=None, rows=ROWS, **options):
    options = dict(max_new_tokens=24, output_logits=True, return_dict_in_generate=True, **options)
    with gpu or nullcontext():
        batch = {name: x.to(model.device) for name, x in left_pad(rows).items()}
        return torch.stack(model.generate(**batch, **options).logits).cpu()


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("llama", dict(num_beams=2)), ("gemma4", {}), ("lfm2", {})], ids=str
)
def test_generate_replays_steps(gpu, family, options):
    assert_same(generated(on_gpu(gpu, family), gpu, **options), generated(on_cpu(family), **options))
    assert gpu.replays >= 12


def test_a_later_call_records_nothing_and_keeps_no_page(gpu, tokenizer):
    model, rows = on_gpu(gpu, reread=0), [random_ids(2400)]

    def both():
        with gpu:
            reply = [each.token for each in GreedySearch(model, tokenizer).stream(input_ids=rows, max_new_tokens=8)]
        return reply, generated(model, gpu, rows).tolist()

    first = both()
    for _ in range(2):  # The pool stops growing, and then each shape comes twice.
        both()
    recorded, replays = len(gpu.graphs), gpu.replays
    assert both() == first
    assert (len(gpu.graphs), gpu.replays) == (recorded, replays + len(first[0]) - 1 + 23)
    gc.collect()
    with gpu:
        assert sum(Runner(model).new_row().store.pools[0].slots.users[1:]) == 0
    assert copy.deepcopy(model).model._inf_llm._stores == {}


def new_weights(model, load):
    layer = model.model.layers[0].mlp
    layer.up_proj.weight = torch.nn.Parameter(layer.gate_proj.weight.detach() * 2)
    load(model)


def other_switch(model, load):
    model.model.norm.variance_epsilon = 3.0


@pytest.mark.parametrize("change", [new_weights, other_switch])
def test_a_model_that_changes_between_calls_is_recorded_again(gpu, change):
    model, plain = on_gpu(gpu, reread=0), on_cpu(reread=0)
    for _ in range(2):
        generated(model, gpu)
    change(model, gpu.load)
    change(plain, lambda _: None)
    assert_same(generated(model, gpu), generated(plain))


def test_a_recording_that_fails_changes_no_token_and_restores_the_stream(gpu, caplog):
    gpu.capture_fails = True
    assert_same(generated(on_gpu(gpu), gpu), generated(on_cpu()))
    assert (gpu.stream, gpu.replays, caplog.text.count("previous error during capture")) == ("default", 0, 1)


def test_heads_that_flash_attention_cannot_serve_are_expanded_and_tiled(gpu, monkeypatch):
    calls, sdpa = [], attention.scaled_dot_product_attention

    def spy(q, k, v, mask, **options):
        calls.append((q.shape[2], k.shape[1], options["enable_gqa"]))
        return sdpa(q, k, v, None if mask is None else attention.causal(q.shape[2], k.shape[2], q.device), **options)

    q, k, v = (torch.randn(1, heads, 40, 512).bfloat16() for heads in (4, 1, 1))
    geometry = attention.Geometry(4, 1, 512, None, 0.05)
    expected = attention.attend(q, k, v, geometry)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(attention, "_GPU_QUERY_TILE", 16)
    with gpu:
        actual = attention.attend(q.to(CUDA), k.to(CUDA), v.to(CUDA), geometry).cpu()
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
    assert calls == [(16, 4, False), (16, 4, False), (8, 4, False)]


@pytest.mark.parametrize(("free", "device_map"), [(2**20, "cuda:0"), (2**18, "auto")])
def test_a_model_that_fits_one_gpu_is_not_spread(gpu, model_dir, monkeypatch, free, device_map):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    gpu.memory = free, 2**30  # The weights have 380,000 bytes.
    assert resolve_placement(RunConfig(path=model_dir)).device == device_map


@pytest.mark.parametrize(
    ("gpu_name", "total", "expected"),
    [
        ("cuda", 2**20, ("cuda:0", "int4")),
        ("cuda", 2**18, ("cuda:0", "int4")),
        ("mps", 2**20, ("mps", None)),
        ("mps", 2**18, ("cpu", "int4")),
    ],
)
def test_weights_are_quantized_as_asked_unless_that_would_cost_apples_gpu(
    gpu, model_dir, monkeypatch, gpu_name, total, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_name == "cuda")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: total)
    gpu.memory = total, total
    placement = resolve_placement(RunConfig(path=model_dir, quantization="int4"))
    assert (placement.device, placement.quantization) == expected


def test_a_model_on_the_second_gpu_replays_its_own_work(gpu, tokenizer):
    model = gpu.load(make_model(), SECOND)
    expected = GreedySearch(on_cpu(), tokenizer).generate(input_ids=ROWS[1:2], max_new_tokens=12)
    with gpu:
        patch_hf(model, **SMALL, fattn=False)
        assert GreedySearch(model, tokenizer).generate(input_ids=ROWS[1:2], max_new_tokens=12) == expected
    assert gpu.replays


@pytest.mark.parametrize("bits", [8, 24])
def test_blocks_are_ranked_alike_with_32_bits_at_a_time(bits):
    scores = torch.randn(3, 500, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    ranks = choice.rank_key(scores, bits).masked_fill(scores == 0.5, choice._NEVER)
    assert torch.equal(choice._highest_by_halves(ranks, 400), ranks.topk(400).indices)


@pytest.mark.parametrize("settings", [{}, dict(memory="index"), dict(repr_topk=2)], ids=str)
def test_layers_on_two_gpus_keep_their_pages_there(gpu, tokenizer, monkeypatch, settings):
    shorten_calibration(monkeypatch.setattr)
    model = gpu.load(make_model())
    gpu.load(model.model.layers[1], SECOND)
    with gpu:
        for module, device in ((model.model.layers[1], SECOND), (model.model.norm, CUDA)):
            add_hook_to_module(module, AlignDevicesHook(device))  # As `device_map` does.
        searcher = GreedySearch(patch_hf(model, **SMALL, **settings, fattn=False, tokenizer=tokenizer), tokenizer)
        context = searcher.prefill(input_ids=ROWS[0])
        layers = context.history.store.pools[0].layers
        assert [layer.pages.planes[0].device for layer in layers.values()] == [CUDA, SECOND]
    assert_same(generated(model, gpu), generated(on_cpu(**settings, tokenizer=tokenizer)))


def wait_in_a_layer(layer):
    forward = layer.forward
    layer.forward = lambda x, *args, **kwargs: forward(x + 0 * x.sum().item(), *args, **kwargs)


def hook_a_layer(layer):
    layer.register_forward_pre_hook(lambda module, args: None)


@pytest.mark.parametrize(
    ("settings", "change", "lines"),
    [(dict(graphs=False), None, 0), (dict(repr_topk=2), None, 1), ({}, wait_in_a_layer, 1), ({}, hook_a_layer, 1)],
)
def test_without_graphs(gpu, tokenizer, caplog, settings, change, lines):
    model = on_gpu(gpu, **settings)
    if change:
        change(model.model.layers[1])
    options = dict(input_ids=ROWS, max_new_tokens=6)
    with gpu:
        replies = [GreedySearch(model, tokenizer).generate(**options) for _ in range(2)]
    assert replies == [GreedySearch(on_cpu(**settings), tokenizer).generate(**options)] * 2
    assert (gpu.graphs, caplog.text.count("without CUDA graphs")) == ([], lines)


def test_the_chat_and_the_server_replay_graphs(gpu, tokenizer, monkeypatch):
    model, done = on_gpu(gpu), threading.Event()
    with gpu:
        reply = [piece.token for piece in Conversation(model, tokenizer, 64).reply("Hallo " * 20, 8)]
        runner = Runner(model)
    assert reply == [piece.token for piece in Conversation(on_cpu(), tokenizer, 64).reply("Hallo " * 20, 8)]
    replays, work = gpu.replays, Engine._work

    def work_on_gpu(engine):
        with gpu:
            work(engine)

    monkeypatch.setattr(Engine, "_work", work_on_gpu)
    with gpu:
        engine = Engine(runner, tokenizer, Limits(4, 4, 1000, 1000, 2**20), 64)
    request = Request(prompt=ROWS[0], max_new_tokens=8, min_new_tokens=8)
    engine.submit([Job(0, request, lambda event: event.piece.finish_reason and done.set())])
    assert done.wait(60)
    engine.stop()
    assert gpu.replays > replays > 0


@pytest.mark.parametrize("room", [2**30, 20 * 10_000, 0], ids=["fits", "overflows", "full"])
def test_only_what_does_not_fit_goes_to_the_host(gpu, room):
    gpu.memory = 2**27 + room, 2**30
    model, cache = on_gpu(gpu), DynamicCache()
    options = dict(max_new_tokens=20, num_beams=2, output_logits=True, return_dict_in_generate=True)
    with gpu:
        batch = {name: x.to(CUDA) for name, x in left_pad(ROWS).items()}
        actual = torch.stack(model.generate(**batch, **options, **cache_kwarg(model, cache)).logits).cpu()
        estimate = estimate_memory(model, 900)
    assert_same(actual, torch.stack(on_cpu().generate(**left_pad(ROWS), **options).logits))
    layer = cache.layers[0].state.rows[0].store.pools[0].layers[0]
    slabs = [plane for slab in layer.overflow.slabs.values() for plane in slab] if layer.overflow else []
    assert all(has_tag(plane, "pinned") for plane in slabs)
    assert all(map(has_tag, layer.pages.planes))
    assert bool(slabs) == (estimate.host > 900 * 20) == (room < 2**30)
    index_and_frames = (900 + 18 + 72) * (64 + 32) + 18 * 4096
    assert estimate.device == min(estimate.total - 900 * 20, max(room, index_and_frames))
    with gpu:  # The pool shrinks, on the device.
        cache.layers[0].state.rows.clear()


def test_the_device_fills_before_the_host_is_used_and_serves_again_when_it_is_free(gpu, tokenizer, monkeypatch):
    searcher = GreedySearch(on_gpu(gpu), tokenizer)
    with gpu:
        start = searcher.prefill("A")
        pool = start.history.store.pools[0]
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**27 + 316 * 4864 - pool._held_on(CUDA), 2**30))
        long = searcher.prefill(input_ids=random_ids(3000), context=start)
        assert pool.resident is not None
        assert 315 * 4864 < pool._held_on(CUDA) <= 316 * 4864
        actual = searcher.score(["and more"], context=long)
        del long
        assert (pool.resident, pool.layers[0].overflow) == (None, None)
    plain = GreedySearch(on_cpu(), tokenizer)
    long = plain.prefill(input_ids=random_ids(3000), context=plain.prefill("A"))
    assert_same(actual, plain.score(["and more"], context=long))


def test_without_triton_offloaded_blocks_are_waited_for_once_in_a_layer(gpu):
    model, cache, waited = on_gpu(gpu, offload=True), DynamicCache(), []
    with gpu:
        ids = torch.tensor([random_ids(664)]).to(CUDA)
        for piece in (*ids[:, :600].split(100, 1), *ids[:, 600:].split(1, 1)):
            gpu.waits.clear()
            model(piece, **cache_kwarg(model, cache))
            waited.append(len(gpu.waits))
    assert set(waited[-32:]) == {2}


def test_stored_files_cross_between_devices(gpu, tokenizer, tmp_path):
    text, plain = "a long text to read. " * 11, GreedySearch(on_cpu(), tokenizer)
    plain.save_context(plain.prefill(text), tmp_path / "context")
    searcher = GreedySearch(on_gpu(gpu, pin_memory=False, offload=True), tokenizer)
    assert (Runner(searcher.model, {}).config.offload, Runner(searcher.model, {}).config.pin_memory) == (True, False)
    with gpu:
        searcher.save_context(searcher.load_context(tmp_path / "context"), tmp_path / "context")
        actual = searcher.score(["more"], context=searcher.load_context(tmp_path / "context"))
        (answer,) = Document.read(searcher.model, tokenizer, text).ask("What?", 2)
    assert_same(actual, plain.score(["more"], context=plain.prefill(text)))
    assert answer.text == Document.read(on_cpu(offload=True), tokenizer, text).ask("What?", 2)[0].text


def test_each_gpu_must_have_room(gpu, monkeypatch):
    store = Runner(on_cpu(offload=False)).new_store()
    store.layout.devices[:] = torch.device("cuda:0"), torch.device("cuda:1")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30 if device.index == 0 else 2**10, 2**30))
    with pytest.raises(MemoryError, match="GPU memory on cuda:1"):
        require_room_for(store, ways_for(store), [range(5000)])


def test_kernels_that_cannot_be_launched_give_way_unless_they_were_asked_for(gpu, monkeypatch, caplog):
    def launch(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(backend, "_triton", lambda *_: backend.Backend(launch, launch, launch, launch))
    monkeypatch.setattr(backend, "_fused_if_possible", backend._fused_if_possible.__wrapped__)
    with gpu:
        q = torch.zeros(1, 1, 16, device=CUDA)
        assert backend.choose_backend(None, q) is backend.TORCH
        with pytest.raises(ValueError, match="C compiler"):
            backend.choose_backend(True, q)
    assert "C compiler" in caplog.text


def test_apples_gpu_is_chosen_and_has_every_operator_that_we_use(tokenizer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_device(RunConfig()) == "mps"
    used = set()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            dtype = getattr(args[0], "dtype", None) if args else None
            assert dtype != torch.float64
            assert not ("scatter_reduce" in func.name() and dtype == torch.long)
            used.add(func.name().removeprefix("aten::"))
            return func(*args, **(kwargs or {}))

    for settings in ({}, dict(block_dtype="int8", shortlist=4, offload=True), dict(repr_topk=2)):
        model = on_cpu(**settings)
        with Operators():
            decode(model, tokenizer, lambda: Sampler(top_p=0.9, repetition_penalty=1.1), new_tokens=(20, 20, 20))
    listed = yaml.load((files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(), yaml.CSafeLoader)
    entries = {entry["func"].partition("(")[0]: entry for entry in listed}

    def has_kernel(entry):
        keys = " ".join(entry.get("dispatch", {}))
        if "structured_delegate" in entry:
            return "MPS" in keys.replace(",", " ").split() or has_kernel(entries[entry["structured_delegate"]])
        return not keys or "Composite" in keys or "MPS" in keys.replace(",", " ").split()

    assert len(used) > 50
    assert [name for name in used if not has_kernel(entries[name])] == []
