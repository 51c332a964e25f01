import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, SMALL, left_pad, make_model, make_tokenizer, random_ids

from inf_llm import GreedySearch, patch_hf, patch_settings, utils
from inf_llm.generation.request import Request
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.patching.runner import Runner
from inf_llm.rows.context_manager import ContextManager


def tokens_of(pieces):
    rows = {}
    for piece in pieces:
        rows.setdefault(piece.row, []).append(piece.token)
    return [rows[row] for row in sorted(rows)]


def stock_generate(model, ids, count):
    output = model.generate(**left_pad([ids]), max_new_tokens=count, do_sample=False, eos_token_id=[0, 2])
    return output[0, len(ids) :].tolist()


@given(
    lengths=st.lists(st.integers(1, 260), min_size=1, max_size=4),
    chunk_size=st.integers(1, 600),
    settings=st.sampled_from([{}, dict(repr_topk=2), dict(type="stream-llm"), dict(type="origin")]),
    family=st.sampled_from(["llama", "gemma2", "granite"]),
)
def test_the_searcher_equals_model_generate(lengths, chunk_size, settings, family):
    model, tokenizer = patch_hf(make_model(family, "eager"), **{**SMALL, **settings}), make_tokenizer()
    rows = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    expected = [stock_generate(model, row, 20) for row in rows]
    searcher, options = GreedySearch(model, tokenizer), dict(input_ids=rows, max_new_tokens=20, chunk_size=chunk_size)
    assert tokens_of(searcher.stream(**options)) == expected


def test_an_unpatched_model_has_full_attention_and_stays_unpatched(stock, tokenizer):
    prompt = "a long prompt " * 15
    expected = tokenizer.decode(stock_generate(stock, tokenizer.encode(prompt), 10), skip_special_tokens=True)
    assert GreedySearch(stock, tokenizer).generate(prompt, max_new_tokens=10) == [expected]
    assert patch_settings(stock) is None


@pytest.mark.parametrize("options", [dict(pad_token="<|endoftext|>"), {}, dict(pad_token="<s>", padding_side="right")])
def test_the_tokenizers_padding_does_not_matter(model, options):
    tokenizer = make_tokenizer(**options)
    before = tokenizer.pad_token, tokenizer.padding_side, tokenizer.backend_tokenizer.to_str()
    searcher, prompts = GreedySearch(model, tokenizer), ["<|endoftext|>a<|endoftext|>", "b" * 150]
    assert searcher.generate(prompts, max_new_tokens=9) == [searcher.generate(p, max_new_tokens=9)[0] for p in prompts]
    assert before == (tokenizer.pad_token, tokenizer.padding_side, tokenizer.backend_tokenizer.to_str())


def test_rows_stop_by_themselves_and_leave(model, tokenizer):
    for seed in range(50):  # A random model often repeats itself, and each row must end on a token of its own.
        rows = [random_ids(length, seed + length) for length in (30, 100, 201)]
        free = [stock_generate(model, row, 4) for row in rows]
        if not {free[0][0], free[1][2]} & {*free[1][:2], *free[2]}:
            break
    sizes = []
    model.generation_config.eos_token_id = [free[0][0], free[1][2]]
    model.lm_head.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[1]))
    gc.collect()
    before, ends = rows_alive(), {}
    for piece in GreedySearch(model, tokenizer).stream(input_ids=rows, max_new_tokens=4):
        ends.setdefault(piece.row, []).append((piece.finish_reason, rows_alive() - before))
    assert [(len(ends[row]), ends[row][-1][0]) for row in range(3)] == [(1, "eos"), (3, "eos"), (4, "length")]
    assert sum(sizes) == 8
    assert ends[2][-2][1] == 2  # The last row, and the empty one that all started from.


def rows_alive():
    return sum(type(thing) is ContextManager for thing in gc.get_objects())


@pytest.mark.parametrize("eos", [None, 7, [7, 8]])
def test_the_template_ends_the_turn(model, tokenizer, eos):
    model.generation_config.eos_token_id = eos
    model.lm_head.register_forward_hook(lambda _, args, out: out.index_fill(-1, torch.tensor(2), 1e3))
    (piece,) = GreedySearch(model, tokenizer).stream([[{"role": "user", "content": "hi"}]])
    assert (piece.text, piece.token, piece.finish_reason) == ("", 2, "eos")


def test_a_stop_string_ends_only_its_row(model, tokenizer):
    searcher = GreedySearch(model, tokenizer)
    first, second = searcher.generate(["first", "second"], max_new_tokens=60)
    stop = next(char for char in first[3:] if char not in second + first[:3] and char.isascii())
    assert searcher.generate(["first", "second"], max_new_tokens=60, stop=[stop]) == [first.split(stop)[0], second]


def test_a_context_is_read_once_and_left_unchanged(model, tokenizer):
    searcher, read = GreedySearch(model, tokenizer), []
    context = searcher.prefill("some shared text. " * 12)
    questions = ["first question?", "and a second one, which is longer?", "first question?"]
    singly = [searcher.generate(q, context=context, max_new_tokens=20)[0] for q in questions]
    assert (
        searcher.generate(questions, context=context, max_new_tokens=20, progress=lambda *p: read.append(p)) == singly
    )
    assert singly[0] == singly[2] != singly[1]
    assert read[-1] == (len("".join(questions)),) * 2
    assert len(context) == context.stats().tokens == 216
    assert searcher.generate("", context=context) == searcher.generate("some shared text. " * 12)
    with pytest.raises(ValueError, match="another model"):
        GreedySearch(patch_hf(make_model(seed=1), **SMALL), tokenizer).generate("a", context=context)


def test_rows_join_between_steps(model, tokenizer):
    runner, rows = Runner(model), [random_ids(length, length) for length in (100, 200, 5)]
    batch, pieces = RunningBatch(runner, tokenizer, 32), []
    for ids in rows:
        batch.add([Request(prompt=ids, max_new_tokens=25)])
        pieces += [piece for _ in range(6) for piece in [*batch.decode(), *batch.read()]]
    assert tokens_of([*pieces, *batch.run()]) == [stock_generate(model, ids, 25) for ids in rows]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(prompts=["a", ""]), "prompt 1 is empty"),
        (dict(input_ids=[[]]), "prompt 0 is empty"),
        (dict(input_ids=[[5, 999]]), "999 is outside"),
        (dict(input_ids=[5, 6]), "list of whole numbers"),
        (dict(prompts="a", input_ids=[[5]]), "either"),
        (dict(prompts="a", stop=[""]), "stop must be"),
        (dict(prompts="a", chunk_size=0), "chunk_size"),
        (dict(prompts="\ud800"), "surrogate"),
    ],
)
def test_bad_input_fails_before_the_first_piece(model, tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        GreedySearch(model, tokenizer).stream(**options)


def test_no_prompts(model, tokenizer):
    assert GreedySearch(model, tokenizer).generate([]) == []


def test_the_adapter_keeps_its_cache_until_cleared(stock, capsys):
    tokenizer = make_tokenizer(CHATML)
    old_config = dict(
        type="inf-llm", path="x", block_size=8, n_init=4, n_local=64, topk=64, repr_topk=4, max_cached_block=32
    )
    model = utils.patch_hf(
        make_model(), "inf-llm", **old_config, exc_block_size=16, fattn=False, base=10000, model_center=False
    )
    assert patch_settings(model).lookup == "paper"
    searcher, first, second = utils.GreedySearch(model, tokenizer), random_ids(10), random_ids(7, 1)
    reply = stock_generate(stock, first, 5)
    assert searcher.generate(input_ids=torch.tensor(first), max_length=5) == [tokenizer.decode(reply)]
    expected = tokenizer.decode(stock_generate(stock, first + reply + second, 5))
    assert searcher.generate(input_ids=torch.tensor([second]), max_length=5, output=True) == [expected]
    assert capsys.readouterr().out == expected + "\n"
    searcher.clear()
    assert searcher.generate(input_ids=torch.tensor(first), extra_end_token_ids=[reply[2]]) == [
        tokenizer.decode(reply[:2])
    ]


def test_a_real_chat_batch(real):
    searcher = GreedySearch(patch_hf(real[0]), real[1])
    chats = [[{"role": "user", "content": text}] for text in ("你好！", "你好，请问你可以做什么？")]
    replies = searcher.generate(chats, max_new_tokens=16)
    assert replies == [searcher.generate([chat], max_new_tokens=16)[0] for chat in chats]
    assert all(reply and "<|im_start|>" not in reply for reply in replies)
