"""benchmark/kinds.py measures the settings and the cases that it is given."""

import json
import random
import runpy
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[1] / "benchmark"


@pytest.fixture
def measure(monkeypatch, tmp_path, model_dir):
    """Runs the script with settings after `--cases`, as the manual does, and gives each arm's figure."""
    monkeypatch.syspath_prepend(BENCHMARK)

    def run(cases, window):
        out = tmp_path / f"window-{window}.jsonl"
        sizes = ["model.n_init=4", f"model.n_local={window}", "model.block_size=8", "model.topk=4"]
        model = [f"model.path={model_dir}", "model.dtype=float32"]
        monkeypatch.setattr(sys, "argv", ["kinds.py", "--cases", str(cases), *model, *sizes, "--out", str(out)])
        runpy.run_path(str(BENCHMARK / "kinds.py"), run_name="__main__")
        return {line["arm"]: line["result"] for line in map(json.loads, out.read_text().splitlines())}

    return run


def test_settings_after_the_file_of_cases_take_effect(measure, tmp_path):
    prompt = "".join(random.Random(0).choices("abcdefgh ", k=300))
    cases = tmp_path / "cases.jsonl"
    cases.write_text(json.dumps({"kind": "letters", "prompt": prompt, "reply": " abc"}) + "\n")
    roomy = measure(cases, window=512)
    tight = measure(cases, window=28)
    stock = tight["whole"]
    assert roomy["patched"] == pytest.approx(stock, abs=1e-4)
    assert tight["patched"] != pytest.approx(stock, abs=1e-3)


def test_a_missing_file_of_cases_is_named(measure, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.jsonl"):
        measure(tmp_path / "absent.jsonl", window=28)
