import json
import re
from collections import Counter

import pytest

from inf_llm import GreedySearch
from inf_llm.apps.evaluation.plan import Choices, assign
from inf_llm.apps.evaluation.tasks import SUITES, TASKS

COUNTING = ["probe_common_words", "probe_frequent_words"]
PARAGRAPHS = [f"Lighthouse {n} was lit in {1800 + n}." for n in range(30)]
TEXT = "\n\n".join(PARAGRAPHS)
QUESTION_FILES = {
    "squad": {
        "version": "v2.0",
        "data": [
            {
                "title": "Lights",
                "paragraphs": [{"context": each, "qas": [{"question": "Why?", "answers": []}]} for each in PARAGRAPHS]
                + [{"context": PARAGRAPHS[7], "qas": [{"question": "When?", "answers": [{"text": "1807"}]}]}],
            }
        ],
    },
    "hotpot": [
        {
            "question": "When?",
            "answer": "1807",
            "supporting_facts": [["Light 7", 0], ["Light 9", 0]],
            "context": [[f"Light {n}", [each]] for n, each in enumerate(PARAGRAPHS)],
        }
    ],
    "marked": {
        "text": TEXT,
        "questions": [
            {"question": "When?", "answers": [1807], "evidence": [[TEXT.index("1807"), TEXT.index("1807") + 4]]}
        ],
    },
}


@pytest.mark.parametrize("name", [name for name in SUITES["probes"] if name not in COUNTING])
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


@pytest.mark.parametrize("name", ["probe_needles", "probe_uuid_needles"])
def test_a_key_among_other_needles_comes_once(name):
    for sample in assign(TASKS[name], Choices(lengths=[200_000], limit=2), len).samples:
        (key,) = re.findall("label on the .+ read", sample.slots["input"])
        assert sample.slots["context"].count(key) == 1


@pytest.mark.parametrize("name", COUNTING)
@pytest.mark.parametrize("length", [2000, 9000, 300_000])
def test_the_words_asked_for_are_the_most_frequent(name, length):
    (sample,) = assign(TASKS[name], Choices(lengths=[length], limit=1), len).samples
    context, answers = sample.slots["context"], sample.labels["answers"]
    *most, (_, runner_up) = Counter(re.findall("[a-z-]+", context)).most_common(len(answers) + 1)
    assert {word for word, times in most if times > runner_up} == set(answers)
    assert 0.85 * length < len(context + sample.slots["input"]) <= length - 60


@pytest.mark.parametrize("form", QUESTION_FILES)
def test_a_question_lies_among_the_other_paragraphs_of_its_file(form, tmp_path):
    (tmp_path / "file.json").write_text(json.dumps(QUESTION_FILES[form]))
    first, last = assign(TASKS["probe_qa"], Choices(data=tmp_path / "file.json", lengths=[3000], limit=2), len).samples
    assert (first.slots["input"], first.labels["answers"]) == ("When?", ["1807"])
    assert len(first.evidence) == (2 if form == "hotpot" else 1)
    assert [sample.slots["context"].count("1807") for sample in (first, last)] == [1, 1]
    assert first.slots["context"].index("1807") < 100 < 2700 < last.slots["context"].index("1807")
    assert all(each in first.slots["context"] for each in PARAGRAPHS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "needs a file of questions"),
        ('{"context": "a"}', "line 1: expected SQuAD's"),
        ('{"data": []}', "no question"),
    ],
)
def test_a_file_without_questions_is_refused(content, message, tmp_path):
    (tmp_path / "file.json").write_text(content or "")
    with pytest.raises(ValueError, match=message):
        assign(TASKS["probe_multihop_qa"], Choices(data=content and tmp_path / "file.json"), len)


@pytest.mark.parametrize("name", ["probe_passkey", "probe_single"])
def test_a_real_model_with_full_attention_solves_the_easy_probes(real, name):
    model, tokenizer = real
    samples = assign(TASKS[name], Choices(lengths=[1024], limit=2), lambda text: len(tokenizer.encode(text))).samples
    chats = [[{"role": "user", "content": "{context}\n\n{input}".format(**sample.slots)}] for sample in samples]
    replies = GreedySearch(model, tokenizer).generate(chats, max_new_tokens=24)
    for reply, sample in zip(replies, samples, strict=True):
        assert sample.labels["answers"][0] in reply
