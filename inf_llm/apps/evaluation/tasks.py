"""Every task and metric, by name."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat

from ...settings.checks import reject_unknown
from . import infinitebench_metrics as infinite
from . import longbench_metrics as long

Metric = Callable[[str, Sequence[str]], float]

_TOKEN = re.compile(r"""(?<!\w)[-+]?\.?\d+(?:[.,:]\d+)*(?!\w)|\w+|[^\w\s.,;:!?'"“”‘’`*()\[\]。-]""")


def _best(metric: Callable[[str, str], float]) -> Metric:
    return lambda prediction, answers: max(metric(prediction, answer) for answer in answers)


def _recall(prediction: str, answers: Sequence[str]) -> float:
    return sum(long.contains(prediction, answer) for answer in answers) / len(answers)


def _exact(prediction: str, answer: str) -> float:
    return float(_tokens_of(prediction) == _tokens_of(answer))


def _tokens_of(text: str) -> list[str]:
    """Case, the marks of a sentence and a leading article do not count, unless they are all that it has."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").casefold()
    tokens: list[str] = _TOKEN.findall(text) or text.split()
    return tokens[1:] if len(tokens) > 1 and tokens[0] in ("a", "an", "the") else tokens


_METRICS: dict[str, Metric] = {
    "f1": _best(long.f1),
    "f1-zh": _best(long.f1_chinese),
    "rouge-l": _best(long.rouge_l),
    "rouge-l-zh": _best(long.rouge_l_chinese),
    "count": _best(long.count),
    "retrieval": _best(long.retrieval),
    "code": _best(long.code_similarity),
    "exact": _best(_exact),
    "contains": _best(long.contains),
    "choice-v2": _best(long.choice_v2),
    "recall": _recall,
    "first-integer": infinite.first_integer,
    "word": infinite.word,
    "upper-case-word": infinite.upper_case_word,
    "first-number": infinite.first_number,
    "last-word": infinite.last_word,
    "prefix": infinite.common_prefix,
    "character-f1": infinite.character_f1,
    "rouge-lsum": infinite.rouge_lsum,
    "choice": infinite.choice,
    "debug": infinite.debug,
}
METRICS = (*_METRICS, "class")
USER_METRICS: dict[str, Metric] = {}


def register_metric(name: str, metric: Metric) -> None:
    """Let `--metric name` choose `metric(prediction, answers)`, which gives a number from 0 to 1."""
    if not callable(metric):
        raise ValueError(f"a metric must be a function, not {metric!r}")
    if not isinstance(name, str) or not name or name in (*METRICS, "perplexity"):
        raise ValueError(f"{name!r} cannot name a metric of your own")
    USER_METRICS[name] = metric


def require_metric(name: str) -> None:
    try:
        reject_unknown([name], [*METRICS, *USER_METRICS], "metric")
    except ValueError as error:
        raise ValueError(f"{error} (a metric of your own needs its --plugin)") from None


def _user_score(name: str, prediction: str, answers: Sequence[str]) -> float:
    score = USER_METRICS[name](prediction, list(answers))
    if not (isinstance(score, SupportsFloat) and 0 <= float(score) <= 1):
        raise ValueError(f"the metric {name} must give a number from 0 to 1, not {score!r}")
    return float(score)


@dataclass(frozen=True)
class Task:
    """`chat` wraps the prompt as a user's turn. `first_line` grades only the first line of a prediction."""

    name: str
    suite: str
    metric: str
    max_new_tokens: int
    chat: bool = True
    first_line: bool = False

    def score(self, prediction: str, answers: Sequence[str], classes: Sequence[str] | None = None) -> float:
        if not answers:
            return 0.0
        if self.first_line:
            prediction = prediction.lstrip("\n").partition("\n")[0]
        if self.metric in USER_METRICS:
            return _user_score(self.metric, prediction, answers)
        if self.metric != "class":
            return _METRICS[self.metric](prediction, answers)
        if not isinstance(classes, list) or not all(isinstance(label, str) for label in classes):
            raise ValueError("the class metric needs `all_classes`, a list of strings")
        return max(long.classification(prediction, answer, classes) for answer in answers)


def as_answers(label: object) -> list[str]:
    """Files hold a label as a string, a number, a list of them, or a list in a list."""
    if isinstance(label, dict) and "text" in label:  # As in SQuAD.
        label = label["text"]
    if isinstance(label, list) and len(label) == 1 and isinstance(label[0], list):
        label = label[0]
    items = label if isinstance(label, list) else [label]
    items = [item.get("text") if isinstance(item, dict) else item for item in items]
    if not all(type(item) in (str, int) or (type(item) is float and math.isfinite(item)) for item in items):
        raise ValueError(f"an answer must be a string, a finite number or a list of them, not {label!r:.60}")
    return [str(int(item) if isinstance(item, float) and item.is_integer() else item) for item in items]


_ALL = (
    Task("narrativeqa", "longbench", "f1", 128),
    Task("qasper", "longbench", "f1", 128),
    Task("multifieldqa_en", "longbench", "f1", 64),
    Task("multifieldqa_zh", "longbench", "f1-zh", 64),
    Task("hotpotqa", "longbench", "f1", 32),
    Task("2wikimqa", "longbench", "f1", 32),
    Task("musique", "longbench", "f1", 32),
    Task("dureader", "longbench", "rouge-l-zh", 128),
    Task("gov_report", "longbench", "rouge-l", 512),
    Task("qmsum", "longbench", "rouge-l", 512),
    Task("multi_news", "longbench", "rouge-l", 512),
    Task("vcsum", "longbench", "rouge-l-zh", 512),
    Task("trec", "longbench", "class", 64, chat=False, first_line=True),
    Task("triviaqa", "longbench", "f1", 32, chat=False, first_line=True),
    Task("samsum", "longbench", "rouge-l", 128, chat=False, first_line=True),
    Task("lsht", "longbench", "class", 64, chat=False, first_line=True),
    Task("passage_count", "longbench", "count", 32),
    Task("passage_retrieval_en", "longbench", "retrieval", 32),
    Task("passage_retrieval_zh", "longbench", "retrieval", 32),
    Task("lcc", "longbench", "code", 64, chat=False),
    Task("repobench-p", "longbench", "code", 64, chat=False),
    Task("longbench_v2", "longbench_v2", "choice-v2", 128),
    # The limits are thunlp/InfLLM's; InfiniteBench's own suit only completion prompts.
    Task("passkey", "infinitebench", "first-integer", 32),
    Task("number_string", "infinitebench", "first-integer", 32),
    Task("kv_retrieval", "infinitebench", "word", 100),
    Task("longdialogue_qa_eng", "infinitebench", "upper-case-word", 32),
    Task("longbook_sum_eng", "infinitebench", "rouge-lsum", 1536),
    Task("longbook_choice_eng", "infinitebench", "choice", 32),
    Task("longbook_qa_eng", "infinitebench", "f1", 32),
    Task("longbook_qa_chn", "infinitebench", "character-f1", 32),
    Task("math_find", "infinitebench", "first-number", 32),
    Task("math_calc", "infinitebench", "prefix", 64000),
    Task("code_run", "infinitebench", "last-word", 32),
    Task("code_debug", "infinitebench", "debug", 32),
    Task("probe_passkey", "probes", "recall", 32),
    Task("probe_single", "probes", "recall", 40),
    Task("probe_uuid", "probes", "recall", 72),
    Task("probe_multikey", "probes", "recall", 40),
    Task("probe_needles", "probes", "recall", 40),
    Task("probe_uuid_needles", "probes", "recall", 112),
    Task("probe_multivalue", "probes", "recall", 96),
    Task("probe_multiquery", "probes", "recall", 112),
    Task("probe_variables", "probes", "recall", 64),
    Task("probe_common_words", "probes", "recall", 120),
    Task("probe_frequent_words", "probes", "recall", 50),
    Task("probe_qa", "probes", "contains", 32),
    Task("probe_multihop_qa", "probes", "contains", 32),
    Task("text_qa", "questions", "f1", 32),
    *(Task(f"niah_{kind}_{number}", "ruler", "recall", 128) for kind in ("single", "multikey") for number in (1, 2, 3)),
    Task("niah_multivalue", "ruler", "recall", 128),
    Task("niah_multiquery", "ruler", "recall", 128),
    Task("vt", "ruler", "recall", 30),
    Task("cwe", "ruler", "recall", 120),
    Task("fwe", "ruler", "recall", 50),
    Task("qa_1", "ruler", "contains", 32),
    Task("qa_2", "ruler", "contains", 32),
    Task("perplexity", "perplexity", "perplexity", 0, chat=False),
)
TASKS = {task.name: task for task in _ALL}
QUESTION_PROBES = ("probe_qa", "probe_multihop_qa")  # Each needs a file of the user's, so no suite has them.
SUITES = {
    suite: [task.name for task in _ALL if task.suite == suite and task.name not in QUESTION_PROBES]
    for suite in ("longbench", "infinitebench", "probes", "ruler")
}
CHINESE = ("multifieldqa_zh", "dureader", "vcsum", "lsht", "passage_retrieval_zh")  # Their `length` counts characters.
LONGBENCH_E = (
    "qasper multifieldqa_en hotpotqa 2wikimqa gov_report multi_news trec triviaqa samsum passage_count "
    "passage_retrieval_en lcc repobench-p"
).split()
