import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from tiny import SMALL, make_model, make_tokenizer

from inf_llm import patch_hf

pytest_plugins = ["serving"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("INF_LLM_CACHE", str(tmp_path / "inf-llm-cache"))
    with torch.no_grad():
        yield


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


@pytest.fixture
def real():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32), AutoTokenizer.from_pretrained(
        REAL_MODEL
    )
