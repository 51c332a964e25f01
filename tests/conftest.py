import os
from array import array
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from tiny import SMALL, make_model, make_tokenizer

from inf_llm import ContextManager, Ranker, patch_hf
from inf_llm.apps.documents.limits import RANKER
from inf_llm.hf.heads import calibration
from inf_llm.search.selection import Source

pytest_plugins = ["agents", "serving"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path, tmp_path_factory, request):
    """The real model is calibrated once. For a random one, a few trials are as good as many."""
    module = request.module.__name__
    if "ranker" not in request.fixturenames:
        monkeypatch.setattr("inf_llm.cli.options.RANKER", "none")
    if "real" in request.fixturenames or module == "test_docs":
        monkeypatch.setenv("INF_LLM_CACHE", str(tmp_path_factory.getbasetemp() / "inf-llm-cache"))
    else:
        monkeypatch.setenv("INF_LLM_CACHE", str(tmp_path / "inf-llm-cache"))
        if module != "test_stored_files":  # Its samples were made with all of them.
            monkeypatch.setattr(calibration, "_REQUEST_TRIALS", 2)
    with torch.no_grad():
        yield


@pytest.fixture
def says_yes(monkeypatch):
    """A random model's verdict on whether a text holds an answer is noise."""
    monkeypatch.setattr("inf_llm.apps.documents.verdict.Judge.holds_the_answer", lambda *given: (True, given[-1][1]))


@pytest.fixture
def draws_on(monkeypatch):
    """A random model's attention goes anywhere. This makes a row's lookups draw on the first place with some text."""

    def set_to(text):
        wanted = array("i", make_tokenizer().encode(text)).tobytes()

        def sources(row):
            start = row.ids.all().tobytes().index(wanted) // 4
            return (Source(start, start + len(wanted) // 4, 1.0),)

        monkeypatch.setattr(ContextManager, "sources", property(sources))

    return set_to


@pytest.fixture
def stock():
    return make_model()


@pytest.fixture
def model():
    return patch_hf(make_model(), **SMALL)


@pytest.fixture
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-model")
    make_model(max_position_embeddings=1024).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def reference_data():
    """Benchmark records and outside ground truth, whose licences keep them out of this repository."""
    folder = Path(os.environ.get("INF_LLM_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no reference data; set INF_LLM_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def ranker():
    """A test that asks for it runs the commands with their default one too."""
    return Ranker(RANKER)


@pytest.fixture
def real():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32), AutoTokenizer.from_pretrained(
        REAL_MODEL
    )
