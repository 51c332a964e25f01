"""Views: against the naive reference, the stock model, a row alone, and the prompt that they came from."""

import copy
import json
import random
import re
from dataclasses import replace
from itertools import islice, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import logits_in_order, logits_in_view, reference_logits
from reference_search import paragraphs, view_of
from templates import NO_SYSTEM_TURN, TURNS, tokenizer_with
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, make_tokenizer, measured, random_ids
from transformers import DynamicCache

from inf_llm import GreedySearch, cache_stats, estimate_memory, patch_hf, patch_settings
from inf_llm.apps.documents.conversation import Conversation
from inf_llm.cli import main
from inf_llm.hf.heads import calibration
from inf_llm.hf.heads.filler import filler_sentences
from inf_llm.hf.heads.finder import ModelFinder
from inf_llm.hf.text.markup import markup_of
from inf_llm.search.heads import Head
from inf_llm.search.queries import Wording, queries_for
from inf_llm.view import requests as query
from inf_llm.view.passages import Search

HEADS = [Head(0, 1), Head(1, 0), Head(1, 3)]
WIDE = dict(n_init=5, n_local=200, block_size=32, topk=8, exc_block_size=64)
ROOMY = dict(n_local=640, reread=160)  # Beside stored blocks a view is short, and here a token is a byte.
# Random heads are noise, so the words must be clear.
FACT, QUESTION = "Zebra Quixote juggles 4711 ripe red kumquats.", "Zebra Quixote juggles ripe red kumquats?"
MEMORIES = pytest.mark.parametrize("memory", ["full", "index", "skim"])


@pytest.fixture(autouse=True)
def calibrations(monkeypatch):
    calls = []

    def calibrate(reader):
        calls.append(1)
        return measured([head for head in HEADS if reader.runner.layers[head.layer].window is None])

    monkeypatch.setattr(calibration, "calibrate", calibrate)
    return calls


@pytest.fixture
def views(monkeypatch):
    """The ids of each view that is made."""
    made, select = [], Search.select

    def spy(search, *args):
        selection = select(search, *args)
        made.append(search.prompt.turns.joined(selection.seen))
        return selection

    monkeypatch.setattr(Search, "select", spy)
    return made


def story(count=40, seed=0):
    sentences = list(islice(filler_sentences(random.Random(seed)), count))
    return " ".join([*sentences[: count // 4], FACT, *sentences[count // 4 :]])


def wide_searcher(family="llama", tokenizer=None, **settings):
    tokenizer = tokenizer or make_tokenizer()
    settings = ROOMY | settings if settings.get("memory") == "full" else settings
    model = make_model(family, max_position_embeddings=1024, vocab_size=len(tokenizer))
    return GreedySearch(patch_hf(model, **WIDE | settings, tokenizer=tokenizer), tokenizer)


@pytest.mark.parametrize("seed", range(6))
def test_the_view_of_an_index_and_its_logits_are_the_references(monkeypatch, views, seed):
    heads, looking = [Head(0, 1), Head(0, 2)], [Head(0, 0), Head(0, 3)]
    monkeypatch.setattr(calibration, "calibrate", lambda reader: measured(heads))
    monkeypatch.setattr(calibration, "calibrate_requests", lambda reader, layer: measured(looking))
    monkeypatch.setattr(query, "_NEAR_END", 64)
    searcher, stock = wide_searcher(memory="index"), make_model(max_position_embeddings=1024)
    config, text, reply = patch_settings(searcher.model), paragraphs(24, seed), random_ids(20)
    view = view_of(stock, searcher.tokenizer, text, config, heads, looking)
    ids = searcher.tokenizer.encode("".join(text))
    (scores,) = searcher.score(input_ids=[ids + reply], start=len(ids))
    assert views == [view]
    assert_same(torch.tensor(scores), logits_of(stock, view + reply)[len(view) - 1 :].log_softmax(-1)[range(20), reply])


@pytest.mark.parametrize(("topk", "is_answered", "blocks"), [(7, True, 1), (16, True, 2), (7, False, 5)])
def test_beside_stored_blocks_a_view_starts_the_reply_and_the_body_goes_on_with_it(
    monkeypatch, views, calibrations, topk, is_answered, blocks
):
    monkeypatch.setattr(Search, "is_answered_by", lambda search, found: is_answered)
    searcher, stock = wide_searcher(topk=topk, reread=64, pinned_share=0), make_model(max_position_embeddings=1024)
    config, reply = patch_settings(searcher.model), random_ids(70)
    context = searcher.prefill("".join(paragraphs(26, 0)))
    (scores,) = searcher.score(input_ids=[reply], start=0, context=context)
    ids, room = list(context.ids), 200 // 8 + 32
    markup = markup_of(searcher.tokenizer)
    body = ids[: context.history.view.pinned[-1].start]
    in_view = logits_in_view(stock, body, views[0], reply[:room], config, markup, blocks)
    after_it = reference_logits(stock, ids + reply, config, len(ids), markup=markup)[len(ids) + room : -1]
    expected = torch.cat([in_view, after_it])
    assert_same(torch.tensor(scores), expected.log_softmax(-1)[range(70), reply])
    assert (len(views), calibrations) == (1, [])


@pytest.mark.parametrize(
    ("copies", "question", "blocks"),
    [(1, QUESTION, 1), (1, "List each colour, shape, size, weight and price of kumquats.", 3), (9, QUESTION, 3)],
    ids=["answered", "one word by chance", "more places than a view holds"],
)
def test_a_view_takes_few_blocks_only_if_its_passages_answer_the_request(monkeypatch, copies, question, blocks):
    monkeypatch.setattr(query, "_NEAR_END", len(question))  # Random heads would take any sentence for the request.
    searcher = wide_searcher(memory="full")
    text = " ".join(story(45 // copies, seed) for seed in range(copies))
    context = searcher.prefill(f"{'-' * 64}\n\n{text}\n\n{question}")
    view = context.history.view
    assert question in searcher.tokenizer.decode(context.ids[view.queries[0][0].start :]).split("\n\n")[0]
    assert view.cache.borrowed == blocks


def test_an_instruction_that_draws_more_attention_than_the_question_does_not_bring_more_blocks(monkeypatch):
    def with_an_instruction(wordings, earlier, match):
        doubtful = [replace(wording, attention=0.5) for wording in wordings]
        return queries_for([Wording("Be brief."), *doubtful], earlier, match)

    monkeypatch.setattr(query, "_NEAR_END", len(QUESTION))
    monkeypatch.setattr(query, "queries_for", with_an_instruction)
    context = wide_searcher(memory="full").prefill(f"{story()}\n\n{QUESTION}")
    assert context.history.view.cache.borrowed == 1


@pytest.mark.parametrize("settings", [dict(memory="index"), dict(memory="skim")], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_a_long_answer_is_the_stock_models_on_one_view_after_another(tokenizer, views, family, settings):
    stock, ids = make_model(family), random_ids(260)
    model, cache = patch_hf(make_model(family), **SMALL | settings, tokenizer=tokenizer), DynamicCache()
    logits_of(model, ids[:150], logits_to_keep=1, **cache_kwarg(model, cache))
    seen, count = list(views[0]), 1
    for token in ids[150:]:
        actual = logits_of(model, [token], **cache_kwarg(model, cache))
        seen, count = [*(views[-1] if len(views) > count else seen), token], len(views)
        assert len(seen) <= 64 + 8
        assert_same(actual, logits_of(stock, seen)[-1:])
    assert (count, cache_stats(cache)[0].tokens, cache.get_seq_length()) == (8, 260, 260)


@given(
    lengths=st.lists(st.integers(1, 260), min_size=2, max_size=4),
    chunk_size=st.integers(1, 300),
    memory=st.sampled_from(["full", "index", "skim"]),
    family=st.sampled_from(["llama", "gemma3_text"]),
)
def test_a_batch_in_the_searcher_equals_generate_on_each_row(lengths, chunk_size, memory, family):
    tokenizer = make_tokenizer()
    model = patch_hf(make_model(family), **SMALL, memory=memory, tokenizer=tokenizer)
    rows, replies = [random_ids(length, seed) for seed, length in enumerate(lengths)], [[] for _ in lengths]
    for piece in GreedySearch(model, tokenizer).stream(input_ids=rows, max_new_tokens=40, chunk_size=chunk_size):
        replies[piece.row].append(piece.token)
    options = dict(max_new_tokens=40, do_sample=False, eos_token_id=[0, 2])
    assert replies == [model.generate(**left_pad([ids]), **options)[0, len(ids) :].tolist() for ids in rows]


@MEMORIES
def test_inside_the_budget_nothing_is_read_again_or_calibrated(stock, tokenizer, views, calibrations, memory):
    model, ids = patch_hf(make_model(), **SMALL, memory=memory, tokenizer=tokenizer), random_ids(64)
    assert_same(logits_of(model, ids, logits_to_keep=1), logits_of(stock, ids)[-1:])
    assert (views, calibrations) == ([], [])


@pytest.mark.parametrize("settings", [dict(reread=0), dict(repr_topk=2), dict(type="stream-llm")], ids=str)
def test_other_methods_never_read_again(views, settings):
    logits_of(patch_hf(make_model(), **SMALL, **settings), random_ids(200), logits_to_keep=1)
    assert views == []


def test_embeddings_are_not_read_again(model, stock, views):
    embeddings = model.get_input_embeddings()(torch.tensor([random_ids(200)]))
    actual = model(inputs_embeds=embeddings, logits_to_keep=1).logits[0]
    assert_same(actual, logits_in_order(stock, random_ids(200), patch_settings(model))[-1:])
    assert views == []
    with pytest.raises(ValueError, match="inputs_embeds"):
        patch_hf(model, **SMALL, memory="index")(inputs_embeds=embeddings)


@MEMORIES
def test_logits_that_will_be_read_are_unmoved_by_what_follows(memory):
    model, ids = patch_hf(make_model(), **SMALL, memory=memory), random_ids(200)
    alone = logits_of(model, ids)
    assert_same(logits_of(model, ids + [0] * 77)[:200], alone)
    assert_same(logits_of(model, ids, use_cache=False), alone)
    kept = logits_of(model, ids, logits_to_keep=10)
    assert_same(logits_of(model, ids[:195] + [7] * 5, logits_to_keep=10)[:5], kept[:5])


@pytest.mark.parametrize("memory", ["index", "skim"])
def test_a_users_own_loop_and_generate_without_a_cache_read_again(memory):
    searcher = wide_searcher(memory=memory)
    model, ids = searcher.model, searcher.tokenizer.encode(f"{story()}\n\n{QUESTION}")
    output = model(torch.tensor([ids]))
    cache = output.get("cache") or output.get("past_key_values")
    logits_of(model, [5], **cache_kwarg(model, cache))
    assert any("4711" in searcher.tokenizer.decode(ids[s.start : s.end]) for s in cache_stats(cache)[0].sources)
    assert_same(*(logits_of(model, ids, logits_to_keep=1, use_cache=each) for each in (True, False)))


def test_a_model_with_no_tokenizer_finds_passages_by_ids(caplog):
    model, cache, ids = (
        patch_hf(make_model(max_position_embeddings=1024), **WIDE | ROOMY),
        DynamicCache(),
        random_ids(2000),
    )
    logits_of(model, ids + ids[700:720], **cache_kwarg(model, cache))
    best = max(cache.layers[0].state.rows[0].found, key=lambda source: source.score)
    assert best.start <= 705 < 715 <= best.end
    assert caplog.text.count("token ids alone") == 1


@MEMORIES
def test_a_view_is_the_opening_its_sources_in_order_and_the_end(views, memory):
    searcher, prompt = wide_searcher(memory=memory), f"{story()}\n\n{QUESTION}"
    context = searcher.prefill(prompt)
    sources, view = context.explain().sources, searcher.tokenizer.decode(views[0])
    assert (searcher.tokenizer.decode(context.ids), context.stats().tokens) == (prompt, len(prompt))
    parts = [prompt[:20], *(prompt[source.start : source.end] for source in sources if source.start > 20), QUESTION]
    assert re.fullmatch(".*".join(map(re.escape, parts)), view, re.DOTALL)
    assert FACT in view


@MEMORIES
@pytest.mark.parametrize("instructions", ["", "\n\nBe brief. Use no lists, and give nothing but the number itself."])
def test_the_searcher_cites_characters_of_the_prompt_or_a_message(memory, instructions, draws_on):
    if memory == "full":
        draws_on("4711")
    searcher, text = (
        wide_searcher(memory=memory),
        "Zoë’s 猫. " + f"{FACT}\n\n".join("".join(paragraphs(30, seed)) for seed in range(2)),
    )
    chat = [{"role": "system", "content": "Hi."}, {"role": "user", "content": f"{text}\n\n{QUESTION}{instructions}"}]
    raw, context = chat[1]["content"], searcher.prefill(text)
    for prompt, options in ((raw, {}), (chat, {}), (raw[len(text) :], dict(context=context))):
        *_, last = searcher.stream([prompt], max_new_tokens=2, **options)
        for source in last.sources:
            given = chat[source.message]["content"] if prompt is chat else raw
            assert (source.message is None, source.text) == (prompt is not chat, given[source.start : source.end])
        assert any("4711" in source.text for source in last.sources)


CODE = "def add(x):\n    zebra_total = 4711\n" + "".join(f"    y += x[{i}]\n" for i in range(90))


@MEMORIES
@pytest.mark.parametrize(
    "ending", ["What is `zebra_total`?", "explain zebraTotal", "    # is zebra_total right?\n    y ="]
)
def test_code_gets_passages_and_its_end_is_never_broken(views, memory, ending):
    searcher, prompt = wide_searcher(memory=memory), "import os\n" * 30 + CODE + ending
    searcher.prefill(prompt)
    view = searcher.tokenizer.decode(views[0])
    assert ("zebra_total = 4711" in view, view[-60:]) == (True, prompt[-60:])


@MEMORIES
def test_every_entry_makes_the_same_view_once(views, memory):
    searcher = wide_searcher(memory=memory)
    model, ids = searcher.model, searcher.tokenizer.encode(f"{story()}\n\n{QUESTION}")
    searcher.generate(input_ids=[ids], max_new_tokens=2)
    for size in (None, 100):
        model.generate(**left_pad([ids]), max_new_tokens=2, prefill_chunk_size=size)
    assert views == views[:1] * 3
    output = model(torch.tensor([ids]))
    logits_of(model, [5], **cache_kwarg(model, output.get("cache") or output.get("past_key_values")))
    assert (FACT in searcher.tokenizer.decode(views[-1]), views[-1][-60:]) == (True, views[0][-60:])


def test_prefill_chunk_size_bounds_the_passes():
    searcher, widths = wide_searcher(), []
    searcher.model.model.layers[-1].mlp.register_forward_hook(lambda _, x, y: widths.append(x[0].shape[1]))
    searcher.prefill(story())  # Calibrates.
    widths.clear()
    searcher.model.generate(**left_pad([random_ids(900)]), max_new_tokens=1, prefill_chunk_size=128)
    assert max(widths) == 128


def talk(turns, seed):
    """Each speaker has an alphabet of their own."""
    rng, letters = random.Random(seed), {"system": "0123", "user": "abcd", "assistant": "WXYZ"}

    def said(role, count):
        words = ("".join(rng.choices(letters[role], k=3)) + rng.choice(["", "", "!"]) for _ in range(count))
        return {"role": role, "content": " ".join(words)}

    earlier = [said(role, rng.randint(1, 60)) for _ in range(turns) for role in ("user", "assistant")]
    return [said("system", 20), *earlier, said("user", 6)]


@pytest.mark.parametrize("template", TURNS)
@given(seed=st.integers(0, 999))
def test_a_view_of_a_chat_is_a_chat_in_which_each_keeps_their_words(views, template, seed):
    tokenizer, chat = tokenizer_with(*TURNS[template]), talk(8, seed)
    wide_searcher(tokenizer=tokenizer, memory="index").prefill(chat)
    view, roles = tokenizer.decode(views[-1]), {"0": "system", "a": "user", "W": "assistant"}
    bare = re.sub(r"<[^<>]*>|\[[^]]*\]|(system|user|assistant|final)", "|", view)
    texts = [text.strip("\n") for text in bare.split("|") if text.strip()]
    spoken = [
        {"role": roles[re.search("[0aW]", text.translate(str.maketrans("123bcdXYZ", "000aaaWWW")))[0]], "content": text}
        for text in texts
        if re.search(r"\w", text)
    ]
    assert all(re.fullmatch(r"[0-3\W]*|[a-d\W]*|[W-Z\W]*", text) for text in texts)
    assert (spoken[0], spoken[-1]["content"].endswith(chat[-1]["content"])) == (chat[0], True)
    rendered = tokenizer.apply_chat_template(spoken, tokenize=False, add_generation_prompt=True)
    assert re.sub(r"\s", "", view) == re.sub(r"\s", "", rendered)


RULES = "Rule one: say nothing of the weather. " * 3 + "Last rule: end with a bow."


@pytest.mark.parametrize("template", [TURNS["chatml"], TURNS["brackets"], NO_SYSTEM_TURN], ids=range(3))
def test_the_system_message_stays_in_view_through_a_long_reply(views, template, caplog):
    tokenizer = tokenizer_with(*template)
    searcher = wide_searcher(tokenizer=tokenizer, n_local=400, topk=12, memory="index")
    chat = [{"role": "system", "content": RULES}, {"role": "user", "content": "Tell a long tale."}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    searcher.score(input_ids=[ids + tokenizer.encode(story())], start=len(ids))
    assert len(views) > 2
    assert all(RULES in text and "Tell a long tale." in text for text in map(tokenizer.decode, views))
    assert "budget" not in caplog.text


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_users_last_message_stays_in_view_behind_results_of_tools(views, wrapped):
    result = "<tool_response>{{ m.content }}</tool_response>" if wrapped else "{{ m.content }}"
    template = TURNS["chatml"][1].replace(
        "{{ m.role }}\n{{ m.content }}",
        "{% if m.role == 'tool' %}user\n" + result + "{% else %}{{ m.role }}\n{{ m.content }}{% endif %}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}</tool_call>{% endfor %}",
    )
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look"}}]}
    rounds = [message for seed in range(4) for message in (call, {"role": "tool", "content": story(8, seed)})]
    chat = [*talk(3, 0)[:-1], {"role": "user", "content": "Book the blue room. Then tell Ines."}, *rounds]
    wide_searcher(tokenizer=tokenizer).prefill(chat)
    view = tokenizer.decode(views[0])
    assert "Book the blue room. Then tell Ines." in view
    assert [view.count(f"<{tag}>") for tag in ("tool_call", "tool_response")] == [
        view.count(f"</{tag}>") for tag in ("tool_call", "tool_response")
    ]


def test_instructions_beyond_their_share_keep_both_ends_and_the_budget_that_would_do_is_named(views, caplog):
    rules = f"First of all, be kind. {RULES * 2}"
    chat = [{"role": "system", "content": rules}, *talk(6, 0)[1:]]
    searcher = wide_searcher()
    for _ in range(2):
        searcher.prefill(chat)
    view = searcher.tokenizer.decode(views[0])
    assert (rules in view, "First of all, be kind." in view, "end with a bow.<|im_end|>" in view) == (False, True, True)
    (budget,) = {*re.findall(r"budget=(\d+)", caplog.text)}
    for settings in (dict(budget=int(budget), reread=64), WIDE | dict(pinned_share=0.75, reread=32)):
        model = patch_hf(searcher.model, **settings, tokenizer=searcher.tokenizer)
        conversation = Conversation(model, searcher.tokenizer, 256)
        conversation.restart(chat[:-1])
        list(conversation.reply(chat[-1]["content"], 1))
        assert rules in searcher.tokenizer.decode(views[-1])


def test_a_reply_that_copies_can_follow_the_text_on(views):
    searcher, text = wide_searcher(memory="index"), paragraphs(60, 0)
    prompt, copied = "".join(text) + f"Go on from {text[20]}", "".join(text[20:40])
    searcher.score([(prompt, copied)])
    assert len(views) > 3
    for view in map(searcher.tokenizer.decode, views[1:]):
        following = copied[copied.index(view[-30:]) + 30 :][:60]
        assert following.strip() in view


@pytest.mark.parametrize("layout", ["{request}\n\n{text}", "{text}\n\n{request}\n\n" + "Be brief. " * 15], ids=range(2))
def test_beside_stored_blocks_a_request_is_found_away_from_the_end(views, layout):
    searcher = wide_searcher(memory="full")
    searcher.prefill([{"role": "user", "content": layout.format(request=QUESTION, text=story())}])
    assert all(part in searcher.tokenizer.decode(views[0]) for part in (FACT, QUESTION))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_an_index_cropped_to_the_budget_is_the_stock_model_again(family):
    searcher, stock, ids = (
        wide_searcher(family, memory="index"),
        make_model(family, max_position_embeddings=1024),
        random_ids(600),
    )
    model, cache = searcher.model, DynamicCache()
    logits_of(model, ids, logits_to_keep=1, **cache_kwarg(model, cache))
    cache.crop(400)
    assert_same(logits_of(model, ids[400:420], **cache_kwarg(model, cache)), logits_of(stock, ids[:420])[400:])
    hit = searcher.prefill(input_ids=ids).head(400)
    assert_same(searcher.prefill(input_ids=ids[400:420], context=hit).logits, logits_of(stock, ids[:420])[-1])


def test_an_index_refuses_gradient_checkpointing_past_the_budget():
    model, ids = patch_hf(make_model(), **SMALL, memory="index").train(), torch.tensor([random_ids(200)])
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    with pytest.raises(ValueError, match="checkpointing needs memory=full"):
        model(ids, labels=ids)


def test_the_commands_keep_sources(model_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    common, text = ["--model", model_dir, "--max-new-tokens", "2", "model.memory=index"], story()
    record = {"prompt": f"{text}\n\n{QUESTION}"}
    (tmp_path / "in.jsonl").write_text(json.dumps(record) + "\n" + json.dumps(record | {"sources": "mine"}))
    for _ in range(2):
        assert main(["generate", "--input", "in.jsonl", "--output", "out.jsonl", *common]) == 0
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (second["sources"], second["_sources"]) == ("mine", first["sources"])
    assert any("4711" in text[source["start"] : source["end"]] for source in first["sources"])

    (tmp_path / "hotpotqa.jsonl").write_text(json.dumps({"context": text, "input": QUESTION, "answers": ["4711"]}))
    assert main(["eval", "--data", "hotpotqa.jsonl", "--out", "run", *common]) == 0
    assert any(
        "4711" in text[start:end] for start, end in json.loads((tmp_path / "run/hotpotqa.jsonl").read_text())["sources"]
    )

    monkeypatch.setattr(
        "sys.stdin", type("Pipe", (), dict(isatty=bool, buffer=[f"{text} {QUESTION}".encode(), b"/sources"]))
    )
    capsys.readouterr()
    assert main(["chat", *common]) == 0
    assert "message 1:1: " in capsys.readouterr().out


@MEMORIES
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_forks_crops_and_files_go_on_as_the_original_would(tmp_path, memory, family):
    searcher, endings = wide_searcher(family, memory=memory), ["word " * 60, ("Who juggles?", " A zebra")]
    context = searcher.prefill(f"{story()}\n\n{QUESTION}")
    expected = searcher.score(endings, context=context)
    searcher.save_context(context, tmp_path / "context")
    loaded = searcher.load_context(tmp_path / "context")
    assert searcher.score(endings, context=loaded) == [pytest.approx(each, abs=1e-5) for each in expected]
    assert loaded.stats().sources == context.stats().sources
    assert (loaded.stats().bytes == context.stats().bytes) == (memory == "index")  # The others leave some out.

    model, cache = searcher.model, DynamicCache()
    logits_of(model, list(context.ids), **cache_kwarg(model, cache))
    fork = copy.deepcopy(cache)
    logits_of(model, random_ids(40), **cache_kwarg(model, fork))
    fork.crop(-40)
    assert cache_stats(fork)[0].sources == ()
    after_crop, unbroken = (
        logits_of(model, random_ids(150, 1), logits_to_keep=1, **cache_kwarg(model, each)) for each in (fork, cache)
    )
    assert_same(after_crop, unbroken)


def test_a_view_does_not_depend_on_the_calls_in_which_its_text_came():
    searcher = wide_searcher()
    ids, context = searcher.tokenizer.encode(f"{story()}\n\n{QUESTION}"), None
    for start, stop in pairwise([0, 700, 1333, 1400, len(ids)]):
        context = searcher.prefill(input_ids=ids[start:stop], context=context)
    assert_same(context.logits, searcher.prefill(input_ids=ids).logits)


@MEMORIES
def test_beams_score_as_their_sequences_do(tokenizer, memory):
    model, ids = patch_hf(make_model(), **SMALL, memory=memory, tokenizer=tokenizer), random_ids(150)
    options = dict(num_beams=3, num_return_sequences=3, length_penalty=0.0, output_scores=True)
    found = model.generate(**left_pad([ids]), max_new_tokens=45, return_dict_in_generate=True, **options)
    scores = GreedySearch(model, tokenizer).score(input_ids=found.sequences, start=150)
    torch.testing.assert_close(torch.tensor(scores).sum(1), found.sequences_scores, atol=1e-3, rtol=0)


def test_an_index_keeps_only_ids_and_a_few_heads_keys():
    searcher = wide_searcher(memory="index")
    short, long = (searcher.prefill(input_ids=random_ids(length)) for length in (4000, 12000))
    assert 4 + 3 * 18 < (long.stats().bytes - short.stats().bytes) / 8000 < 20 + 3 * 18
    assert long.history.store.pools[0].slots.capacity * 32 < 4000
    assert long.stats().bytes < estimate_memory(searcher.model, 12000).total < 3 * long.stats().bytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(reread=7), "8 to 32"),
        (dict(reread=33), "8 to 32"),
        (dict(memory="index", reread=0), "needs"),
        (dict(memory="index", type="stream-llm"), "needs"),
        (dict(memory="keys"), "one of"),
        (dict(pinned_share=1), "between 0 and 0.75"),
        (dict(budget=100), "budget=100 is not"),
        (dict(tokenizer="gpt2"), "transformers tokenizer"),
        (dict(config="smolm2"), "did you mean"),
    ],
    ids=str,
)
def test_bad_settings(stock, settings, message):
    with pytest.raises(ValueError, match=message):
        patch_hf(stock, **SMALL, **settings)


def test_one_knob_and_configs(tmp_path, caplog):
    model = make_model(max_position_embeddings=131072)
    for budget in (2, 100, 2112, 4096, 50_000):
        config = patch_settings(patch_hf(model, budget=budget))
        assert (config.budget, config.n_local >= config.topk * config.block_size - 32) == (budget, True)
    assert patch_settings(patch_hf(model, budget=2112)) == patch_settings(patch_hf(model, config="smollm2"))
    assert patch_settings(patch_hf(model, config="smollm2", budget=4096)).budget == 4096
    (tmp_path / "own.yaml").write_text("model: {type: stream-llm, n_init: 4, n_local: 100}")
    config = patch_settings(patch_hf(model, config=tmp_path / "own.yaml", n_init=8))
    assert (config.type, config.budget, caplog.text) == ("stream-llm", 108, "")


def test_a_loaded_context_finds_the_same_and_is_spelled_only_once(monkeypatch, tmp_path):
    monkeypatch.setattr("inf_llm.search.words._SEGMENT", 8)
    searcher, spelled, spell = wide_searcher(), [], ModelFinder.spell
    context = searcher.prefill(story()).head(900)
    searcher.save_context(context, tmp_path / "context")
    starts = context, searcher.load_context(tmp_path / "context")
    monkeypatch.setattr(ModelFinder, "spell", lambda self, *place: spelled.append(place[1:]) or spell(self, *place))
    kept, fresh = (searcher.prefill(f"{story(9, 1)}\n\n{QUESTION}", context=each).stats().sources for each in starts)
    assert (kept, (320, 352) in spelled) == (fresh, False)
