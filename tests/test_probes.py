import pytest

from inf_llm import GreedySearch
from inf_llm.evaluation.plan import Choices, assign
from inf_llm.evaluation.tasks import SUITES, TASKS


@pytest.mark.parametrize("name", SUITES["probes"])
@pytest.mark.parametrize("haystack", [None, "One sentence. Another one! 第三句。"])
def test_probes_are_seeded_and_as_long_as_asked(name, haystack, tmp_path):
    (tmp_path / "hay").write_text(haystack or "")
    options = dict(lengths=[1000, 20000], limit=3, haystack=tmp_path / "hay" if haystack else None)
    samples, again, other = (assign(TASKS[name], Choices(**options, seed=seed), len).samples for seed in (0, 0, 1))
    assert samples == again != other
    for sample in samples:
        context, labels = sample.slots["context"], sample.labels
        assert labels["length"] - 200 < len(context + sample.slots["input"]) <= labels["length"] - 60
        assert context.index(labels["answers"][0]) / len(context) == pytest.approx(labels["depth"], abs=0.25)
        assert TASKS[name].score(context, labels["answers"]) == 1


@pytest.mark.parametrize("name", ["probe_passkey", "probe_single"])
def test_a_real_model_with_full_attention_solves_the_easy_probes(real, name):
    model, tokenizer = real
    samples = assign(TASKS[name], Choices(lengths=[1024], limit=2), lambda text: len(tokenizer.encode(text))).samples
    chats = [[{"role": "user", "content": "{context}\n\n{input}".format(**sample.slots)}] for sample in samples]
    replies = GreedySearch(model, tokenizer).generate(chats, max_new_tokens=24)
    for reply, sample in zip(replies, samples, strict=True):
        assert sample.labels["answers"][0] in reply
