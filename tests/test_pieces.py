"""A text is read once, wherever it stands, and the result never depends on what a store holds."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies
from reference import cuts, reference_logits
from tiny import SMALL, assert_same, left_pad, make_model, make_tokenizer, random_ids
from transformers import AutoModelForCausalLM

from inf_llm import GreedySearch, PieceStore, cache_stats, patch_hf, patch_settings, quantize
from inf_llm.cli import main
from inf_llm.hf.text.markup import markup_of
from inf_llm.pieces.cuts import pieces_of
from inf_llm.pieces.folder import FolderShelf
from inf_llm.settings.fitting import fit
from inf_llm.storage.json_files import Journal

TEXT = random_ids(600)
CONFIG = fit(SMALL, 256)
MARKUP = markup_of(make_tokenizer())
EDITS = {
    "none": TEXT,
    "a new start": [7, 8, 9, *TEXT],
    "a changed word": [*TEXT[:300], 5, *TEXT[301:]],
    "a part cut out": TEXT[:200] + TEXT[260:],
    "two parts swapped": TEXT[:100] + TEXT[300:500] + TEXT[100:300] + TEXT[500:],
}


def searcher_of(pieces=None, model=None, **settings):
    model = model or make_model(max_position_embeddings=4096)
    tokenizer = make_tokenizer()
    return GreedySearch(patch_hf(model, tokenizer=tokenizer, pieces=pieces, **{**SMALL, **settings}), tokenizer)


def logits(searcher, ids, **options):
    return searcher.prefill(input_ids=ids, **options).logits


def reused(searcher, ids=TEXT):
    return searcher.prefill(input_ids=ids).stats().tokens_reused


def embedded(model):
    """Has the number of tokens in each later pass."""
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


@given(strategies.lists(strategies.sampled_from([2, 5, 6, 7, 8, *MARKUP.line_ends]), min_size=1, max_size=300))
def test_cuts_match_the_reference_and_never_move_as_a_text_grows(ids):
    starts = [piece.tokens.start for piece in pieces_of(ids, MARKUP, CONFIG)]
    assert starts == cuts(ids, CONFIG, MARKUP)
    earlier = [piece.tokens.start for piece in pieces_of(ids[: len(ids) // 2 + 1], MARKUP, CONFIG)]
    assert earlier == starts[: len(earlier)]


@pytest.mark.parametrize("ids", [[5] * 500, [5, 6, 7] * 200, TEXT], ids=["one token", "a pattern", "random"])
def test_a_piece_and_its_preface_fit_the_budget(ids):
    pieces = pieces_of(ids, MARKUP, CONFIG)
    assert [token for piece in pieces for token in piece.tokens] == list(range(len(ids)))
    assert max(len(piece.prompt(ids)) for piece in pieces) <= CONFIG.budget + CONFIG.block_size
    assert min(len(piece.tokens) for piece in pieces[:-1]) >= CONFIG.piece_size


def test_an_edit_anywhere_leaves_all_but_a_few_pieces():
    ids = random_ids(5000)
    known = {piece.digest(ids) for piece in pieces_of(ids, MARKUP, CONFIG)}
    counts = []
    for place in random.Random(0).sample(range(5000), 50):
        edited = [*ids[:place], 5, 6, *ids[place:]]
        counts.append(sum(piece.digest(edited) not in known for piece in pieces_of(edited, MARKUP, CONFIG)))
    assert sum(counts) / 50 < 4
    assert max(counts) < len(known) / 10


@pytest.mark.parametrize("sizes", [(16, 16), (5, 0), (40, 24)])
def test_pieces_match_the_reference(sizes):
    searcher = searcher_of(piece_size=sizes[0], piece_lead=sizes[1], pinned_share=0)
    ids = searcher.tokenizer.encode("One line,\nand a longer one.<|im_end|>\nWhat else is there to say?\n") * 4
    stock = make_model(max_position_embeddings=4096)
    expected = reference_logits(stock, ids, patch_settings(searcher.model), markup=MARKUP)
    assert_same(logits(searcher, ids), expected[-1])


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("in_a_folder", [False, True])
def test_an_edited_text_is_mostly_reused_and_reads_as_if_it_were_not(edit, in_a_folder, tmp_path):
    searcher = searcher_of(PieceStore(tmp_path if in_a_folder else None), reread=0)  # A search has passes of its own.
    assert reused(searcher) == 0
    passes = embedded(searcher.model)
    context = searcher.prefill(input_ids=EDITS[edit])
    assert context.stats().tokens_reused > 250
    assert sum(passes) < 500
    assert_same(context.logits, logits(searcher_of(reread=0), EDITS[edit]))


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "deepseek_v3", "gpt_oss", "smollm3"])
def test_every_kind_of_layer_is_reused(family):
    model = make_model(family, "eager", max_position_embeddings=4096)
    expected = logits(searcher_of(None, model), TEXT[:300])
    searcher = searcher_of(PieceStore(), model)
    searcher.prefill(input_ids=[9, 9, *TEXT[:300]])
    context = searcher.prefill(input_ids=TEXT[:300])
    assert context.stats().tokens_reused > 100
    assert_same(context.logits, expected)


@pytest.mark.parametrize("settings", [{"block_dtype": "int8"}, {"offload": True}, {"reread": 16}], ids=str)
def test_every_way_to_store_is_reused(settings):
    searcher = searcher_of(PieceStore(), **settings)
    first = logits(searcher, TEXT)
    assert reused(searcher) > 400
    assert_same(logits(searcher, TEXT), first)


def test_a_recurrent_model_reads_in_order_and_says_so(caplog):
    searcher = searcher_of(PieceStore(), make_model("lfm2", max_position_embeddings=4096))
    assert [reused(searcher), reused(searcher)] == [0, 0]
    assert "pieces has no effect" in caplog.text


def test_stock_generate_and_the_searcher_share_a_store():
    searcher = searcher_of(PieceStore())
    expected = logits(searcher, TEXT)
    output = searcher.model.generate(
        **left_pad([TEXT, TEXT[:90]]), max_new_tokens=1, return_dict_in_generate=True, output_logits=True
    )
    assert cache_stats(output.get("cache") or output.get("past_key_values"))[0].tokens_reused > 400
    assert_same(output.logits[0][0], expected)


def test_a_batch_reads_what_its_rows_share_once():
    store = PieceStore()
    rows = [[5] * count + TEXT for count in (0, 3, 40)]
    replies = searcher_of(store).generate(input_ids=rows, max_new_tokens=4)
    assert store.tokens_read < 1.6 * len(TEXT)
    assert replies == [searcher_of().generate(input_ids=[row], max_new_tokens=4)[0] for row in rows]


def test_a_row_reads_what_it_repeats_once():
    assert reused(searcher_of(PieceStore()), TEXT[:300] * 3) > 400


def test_a_model_keeps_nothing_unless_it_is_asked():
    searcher = searcher_of()
    assert [reused(searcher), reused(searcher)] == [0, 0]


def test_the_last_layer_of_a_piece_stops_at_its_keys():
    searcher = searcher_of(reread=0)
    counts = []
    searcher.model.model.layers[-1].mlp.register_forward_hook(lambda _, x, __: counts.append(x[0].shape[1]))
    searcher.prefill(input_ids=TEXT)
    assert sum(counts) == CONFIG.closing


def _another_weight(model):
    model.model.layers[0].mlp.down_proj.weight.data[3, 5] += 1e-3


def _swapped_rows(model):
    weight = model.get_input_embeddings().weight.data
    weight[[100, 101]] = weight[[101, 100]]


def _a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 1.5)


def _an_adapter(model):
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(target_modules=["k_proj"], init_lora_weights=False), model).eval()


@pytest.mark.parametrize("change", [_another_weight, _swapped_rows, _a_hook, _an_adapter])
def test_a_model_that_has_changed_gets_no_hit(change):
    searcher = searcher_of(PieceStore())
    reused(searcher)
    change(searcher.model)
    assert reused(searcher) == 0
    assert reused(searcher) > 400


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (lambda model: model.bfloat16(), {}),
        (quantize, {}),
        (lambda model: model, {"base": 5000}),
        (lambda model: model, {"block_dtype": "int8"}),
    ],
    ids=["dtype", "quantized", "rope", "block_dtype"],
)
def test_only_the_same_model_and_settings_share(change, settings):
    store = PieceStore()
    reused(searcher_of(store))
    assert reused(searcher_of(store, change(make_model(max_position_embeddings=4096)), **settings)) == 0
    assert reused(searcher_of(store)) > 400


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_a_text_that_is_larger_than_the_limit_keeps_a_part(in_a_folder, tmp_path):
    store = PieceStore(tmp_path if in_a_folder else None, max_mb=0.1)
    searcher = searcher_of(store)
    reused(searcher, random_ids(600, seed=1))
    reused(searcher)
    assert 0.06 * 2**20 < store.nbytes <= 0.1 * 2**20
    assert 100 < reused(searcher) < 210
    store.clear()
    assert (store.nbytes, reused(searcher)) == (0, 0)


def test_pieces_yield_to_a_row_that_needs_the_memory(monkeypatch):
    store = PieceStore()
    searcher = searcher_of(store, memory="full")
    reused(searcher)
    kept = store.nbytes
    monkeypatch.setattr("inf_llm.cache.footprint.free_host_memory", lambda: 200_000 + kept - store.nbytes)
    with pytest.raises(MemoryError):
        reused(searcher, random_ids(4000))
    assert store.nbytes == kept
    monkeypatch.setattr(PieceStore, "leave_free", lambda *_: False)
    reused(searcher, random_ids(600, seed=1))
    assert store.nbytes < kept


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "a flipped bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "a later version": lambda data: data.replace(b'"version":"1"', b'"version":"9"'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_piece_is_read_again(damage, tmp_path):
    searcher = searcher_of(PieceStore(tmp_path))
    expected = logits(searcher, TEXT)
    for path in tmp_path.glob("*.piece"):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    context = searcher.prefill(input_ids=TEXT)
    assert context.stats().tokens_reused == 0
    assert_same(context.logits, expected)
    assert reused(searcher) > 400


def test_a_piece_under_the_name_of_another_is_read_again(tmp_path):
    searcher = searcher_of(PieceStore(tmp_path))
    reused(searcher)
    first, *others = tmp_path.glob("*.piece")
    for path in others:
        shutil.copy(first, path)
    assert reused(searcher) < 72


def test_the_first_version_of_a_piece_opens(tmp_path):
    (sample,) = (Path(__file__).parent / "samples" / "pieces-v1").glob("*.piece")
    planes = FolderShelf(Path(shutil.copytree(sample.parent, tmp_path / "pieces")), 2**20).get(sample.stem)
    assert {name: plane.flatten().tolist() for name, plane in planes.items()} == {
        "0.keys": [0, 1, 2, 3],
        "0.values": [4, 5, 6, 7],
    }


@pytest.mark.parametrize("arguments", [{"max_mb": -1}, {"max_mb": "1"}, {"folder": __file__}])
def test_a_bad_store_is_refused(arguments):
    with pytest.raises(ValueError, match=r"max_mb|cannot be kept"):
        PieceStore(**arguments)


def generate_command(model_dir, folder, name, *options):
    settings = [f"model.{key}={value}" for key, value in SMALL.items()]
    files = ["--input", str(folder / "in.jsonl"), "--output", str(folder / name)]
    return ["generate", "--model", model_dir, *files, "--max-new-tokens", "4", *settings, *options]


def test_processes_share_a_folder_that_the_cache_command_lists_and_clears(model_dir, tmp_path, capsys):
    text = "".join(random.Random(0).choices("abcdefg \n", k=700))
    for start in ("", "Well. "):
        Journal(tmp_path / "in.jsonl").append({"prompt": start + text})
    folder = tmp_path / "pieces"
    command = generate_command(model_dir, tmp_path, "shared.jsonl", "--pieces", str(folder), "--world-size", "2")
    ranks = [subprocess.Popen([sys.executable, "-m", "inf_llm", *command, "--rank", rank]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert main(generate_command(model_dir, tmp_path, "alone.jsonl", "--pieces-mb", "0")) == 0
    shared, alone = (Journal(tmp_path / name).read() for name in ("shared.jsonl", "alone.jsonl"))
    assert [line["text"] for line in shared] == [line["text"] for line in alone]

    searcher = searcher_of(PieceStore(folder), AutoModelForCausalLM.from_pretrained(model_dir))
    assert reused(searcher, searcher.tokenizer.encode(text)) > 500

    count = len(list(folder.iterdir()))
    (folder / "notes.piece").write_text("The user's own.")
    assert main(["cache", "--pieces", str(folder)]) == 0
    assert f"{count} pieces in" in capsys.readouterr().out
    assert main(["cache", "clear", "--pieces", str(folder)]) == 0
    assert [path.name for path in folder.iterdir()] == ["notes.piece"]


def test_a_command_reuses_with_no_flag_and_says_so_and_writes_no_piece(model_dir, tmp_path, capsys):
    text = "".join(random.Random(0).choices("abcdefg \n", k=700))
    for start in ("", "Well. "):
        Journal(tmp_path / "in.jsonl").append({"prompt": start + text})
    assert main(generate_command(model_dir, tmp_path, "out.jsonl")) == 0
    assert " reused" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.piece"))


def test_an_edit_flips_an_answer_and_removed_text_is_forgotten(real):
    from pydoc_data.topics import topics

    model, tokenizer = real
    store = PieceStore()
    searcher = GreedySearch(patch_hf(model, tokenizer=tokenizer, pieces=store, budget=448, piece_lead=32), tokenizer)
    text = " ".join(topics["types"].split())

    def answer(fact):
        prompt = f"{text[:1500]}\n{fact}\n{text[1500:4500]}\nThe name of the harbour master's cat is"
        return searcher.generate(prompt, max_new_tokens=5)[0]

    assert "Marzipan" in answer("The name of the harbour master's cat is Marzipan.")
    assert "Pumpkin" in answer("The name of the harbour master's cat is Pumpkin.")
    forgotten = answer("")
    assert "Marz" not in forgotten
    assert "Pump" not in forgotten
    assert store.tokens_reused > 600


def test_no_piece_is_kept_of_a_pass_that_failed():
    store = PieceStore()
    searcher = searcher_of(store)
    searcher.model.get_input_embeddings().weight[4:] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        searcher.prefill(input_ids=TEXT)
    assert store.nbytes == 0
