import re

from tiny import make_model

from inf_llm import estimate_memory, patch_hf
from inf_llm.cli import main


def facts(capsys, *arguments):
    status = main(["doctor", *arguments])
    return status, {line[:16].strip(): line[16:] for line in capsys.readouterr().out.splitlines()}


def test_it_says_what_the_model_gets(model_dir, capsys):
    status, said = facts(capsys, "--model", model_dir, "model.budget=320", "model.quantization=int4")
    assert (status, said["device"], said["dtype"]) == (0, "cpu", "float32 with int4 weights")
    assert (said["budget"], said["trained window"]) == ("320", "1,024 tokens")
    model = patch_hf(make_model(max_position_embeddings=1024), budget=320)
    stored = int(re.sub(r"\D", "", said["a stored token"]))
    assert abs(stored * 64_000 / estimate_memory(model, 64_000).total - 1) < 0.05
    assert all(re.match(r"[\d,.]+ tokens a second", said[name]) for name in ("reading", "writing"))


def test_it_says_why_kernels_are_off_even_if_the_model_does_not_load(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    status, said = facts(capsys, "--model", str(tmp_path))
    assert (status, "device" in said) == (2, False)
    assert said["C kernels"].startswith("off, since no-such-compiler cannot build them")
