"""Folders as transformers and peft save them, whole and spoilt."""

import json
import re
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_same, logits_of, make_model, make_tokenizer, random_ids
from transformers import AutoModelForCausalLM, TorchAoConfig

from inf_llm import GreedySearch
from inf_llm.apps.loading import models as loading
from inf_llm.cli import main
from inf_llm.run_config import RunConfig

IDS = random_ids(30)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def folder(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(path, *words):
        (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
        files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
        assert main(["generate", *files, "--model", str(path), *words]) == 2
        assert not (tmp_path / "out.jsonl").exists() or not (tmp_path / "out.jsonl").read_text()
        return capsys.readouterr().err

    return run


def loaded(path, **options):
    run = RunConfig(path=str(path), device="cpu", **options)
    return loading.load_model(run, loading.load_tokenizer(run))


def adapt(base, target, tokens=None, **options):
    model = AutoModelForCausalLM.from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens)
    config = peft.LoraConfig(**dict(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False) | options)
    adapted = peft.get_peft_model(model, config).eval()
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.02 * torch.randn_like(weight)  # As training would.
    adapted.save_pretrained(target)
    return logits_of(adapted, IDS)


def change_tensors(path, change):
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path, {"format": "pt"})


def change_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("is_beside", [False, True])
@pytest.mark.parametrize(
    "options", [{}, dict(use_dora=True), dict(modules_to_save=["lm_head"]), dict(tokens=270)], ids=str
)
def test_an_adapter_gives_the_adapted_model(folder, tmp_path, is_beside, options):
    target = folder if is_beside else tmp_path / "adapter"
    expected = adapt(folder, target, **options)
    torch.testing.assert_close(logits_of(loaded(target), IDS), expected, atol=1e-3, rtol=0)
    assert (logits_of(loaded(target, quantization="int8"), IDS) - expected).norm() < 0.1 * expected.norm()


ON_THE_VOCABULARY = [
    dict(target_modules=["lm_head"]),
    dict(target_modules=["embed_tokens"]),
    dict(target_modules=["embed_tokens", "lm_head", "q_proj"], use_dora=True),
    dict(target_modules=["embed_tokens", "lm_head"], tokens=270),
    dict(modules_to_save=["embed_tokens"]),
    dict(modules_to_save=["lm_head"]),
    dict(modules_to_save=["embed_tokens", "lm_head"], tokens=270),
    dict(trainable_token_indices=IDS[:5]),
    dict(trainable_token_indices=[*IDS[:5], 265], tokens=270),
    dict(lora_bias=True),
]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
@pytest.mark.parametrize("options", ON_THE_VOCABULARY, ids=str)
def test_an_adapter_that_cannot_be_merged_gives_what_peft_gives(folder, tmp_path, options):
    make_model(tie_word_embeddings=True, max_position_embeddings=1024).save_pretrained(folder)
    expected = adapt(folder, tmp_path / "adapter", **options)
    model = loaded(tmp_path / "adapter")
    assert_same(logits_of(model, IDS), expected)
    assert len(GreedySearch(model, make_tokenizer()).generate(input_ids=[IDS], max_new_tokens=2)) == 1
    rounded = loaded(tmp_path / "adapter", quantization="int8")
    assert (logits_of(rounded, IDS) - expected).norm() < 0.1 * expected.norm()


def test_an_adapter_is_not_rounded_into_weights_of_half_precision(folder, tmp_path):
    adapt(folder, tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    expected = logits_of(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), IDS)
    run = RunConfig(path=str(tmp_path / "adapter"), device="cpu", dtype="bfloat16")
    assert torch.equal(logits_of(loading.load_stock_model(run), IDS), expected)


def test_an_adapter_that_a_prompt_switches_on_is_refused(folder, refusal):
    adapt(folder, folder, alora_invocation_tokens=[5, 6], task_type="CAUSAL_LM")
    assert "aLoRA" in refusal(folder)


def test_an_adapter_is_never_passed_over(folder, refusal, monkeypatch):
    adapt(folder, folder)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        assert '".[adapters]"' in refusal(folder)
    change_tensors(folder / "adapter_model.safetensors", lambda tensors: dict(list(tensors.items())[1:]))
    assert re.search(r"lacks \S*layers.0.mlp.up_proj.lora_A", refusal(folder))
    (folder / "adapter_model.safetensors").unlink()
    assert "lacks adapter_model.safetensors" in refusal(folder)


def test_an_adapter_whose_base_is_gone(folder, tmp_path, refusal):
    adapt(folder, tmp_path / "adapter")
    shutil.rmtree(folder)
    assert f"the folder {folder} does not exist" in refusal(tmp_path / "adapter")


def test_weights_that_transformers_saved_quantized(folder, tmp_path, refusal):
    from torchao.quantization import Int8WeightOnlyConfig

    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=TorchAoConfig(Int8WeightOnlyConfig(version=2))
    )
    model.save_pretrained(tmp_path / "saved")
    make_tokenizer().save_pretrained(tmp_path / "saved")
    assert_same(logits_of(loaded(tmp_path / "saved"), IDS), logits_of(model, IDS))
    assert "already quantized, by torchao" in refusal(tmp_path / "saved", "model.quantization=int4")


def cut(path):
    path.write_bytes(path.read_bytes()[:-99])


def renaming(part):
    return lambda path: change_tensors(
        path, lambda all: {f"_orig_mod.{k}" if part in k else k: x for k, x in all.items()}
    )


def with_a_lora(path):
    change_tensors(path, lambda all: all | {"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(4, 64)})


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("model.safetensors", renaming(""), r"lacks \d+ of the model's weights.* _orig_mod\."),
        ("model.safetensors", renaming("1.mlp.up"), r"lacks 1 of the model's weights, such as \S*1.mlp.up"),
        ("model.safetensors", with_a_lora, r"no place for, such as \S*lora_A"),
        ("model.safetensors", cut, "model.safetensors is cut short"),
        ("model.safetensors", lambda path: path.write_text(POINTER), "model.safetensors is only a git-lfs pointer"),
        ("model.safetensors", lambda path: path.rename(path.with_name("pytorch_model.bin")), "is a pickle"),
        ("config.json", lambda path: path.unlink(), "lacks config.json"),
        ("config.json", cut, "config.json"),
        ("config.json", lambda path: change_json(path, num_hidden_layers=1), r"no place for, such as model.layers.1"),
        ("config.json", lambda path: change_json(path, intermediate_size=80), r"of the shape \[64, 96\]"),
        ("tokenizer.json", lambda path: path.unlink(), "lacks tokenizer.json"),
        ("tokenizer.json", cut, "tokenizer.json: not valid JSON"),
        ("tokenizer.json", lambda path: path.write_text(POINTER), "tokenizer.json is only a git-lfs pointer"),
        ("generation_config.json", lambda path: path.write_text("{"), "generation_config.json: not valid JSON"),
    ],
    ids=range(14),
)
def test_a_part_that_is_missing_or_damaged_is_named(folder, refusal, name, spoil, message):
    spoil(folder / name)
    assert re.search(message, refusal(folder))


def test_a_missing_shard_is_named(folder, refusal):
    (folder / "model.safetensors").unlink()
    make_model().save_pretrained(folder, max_shard_size="200KB")
    assert_same(logits_of(loaded(folder), IDS), logits_of(make_model(), IDS))
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(folder)


def test_a_path_may_start_at_home_and_a_mistyped_one_is_named(folder, refusal, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert loaded("~/model", tokenizer_path="~/model").config.num_hidden_layers == 2
    for path in ("~/modle", "./modle", "models/small/modle"):
        assert f"the folder {path} does not exist" in refusal(path)


def test_a_full_gpu_is_a_clear_error(folder, refusal, monkeypatch):
    def from_pretrained(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 112.00 MiB.")

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", from_pretrained)
    assert "does not fit the GPU's free memory" in refusal(folder)
