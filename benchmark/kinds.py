"""For each kind of prompt, how much of what full attention gains a patched model keeps, beside cutting the middle out.

python benchmark/kinds.py [model.memory=index ...] [--config NAME] [--generate] --cases cases.jsonl

A line of a file has a `kind`, the right `reply`, and a raw `prompt` or `messages`, after which a `lead` may begin the
reply. cases.py writes such a file. Each prompt must fit the model's trained window.

A reply's log-probability is rated on a scale from the model shown only the prompt's end (0) to the model shown all of
it (100). With --generate, answers that contain the reply are counted instead. Results are appended to --out as they
come, and are not measured again.
"""

from __future__ import annotations

import argparse
import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from records import add_model_arguments
from transformers import PreTrainedTokenizerBase

from inf_llm import GreedySearch, patch_hf
from inf_llm.apps.loading.models import load_stock_model, load_tokenizer, resolve_settings
from inf_llm.chat_format.prompts import common_start, encode_chat
from inf_llm.hf.text.tokens import encode_raw
from inf_llm.run_config import RunConfig, load_run_config
from inf_llm.storage.files import read_text
from inf_llm.storage.json_files import Journal, parse_records, require_valid

ARMS = ("end", "whole", "cut", "patched")
_SPARE_TOKENS = 14  # For an answer's words before the reply.


@dataclass(frozen=True)
class Case:
    kind: str
    prompt: list[int]
    reply: str


def read_cases(paths: Sequence[Path], tokenizer: PreTrainedTokenizerBase, run: RunConfig) -> list[Case]:
    cases = []
    records = [record for path in paths for record in parse_records(read_text(path), str(path))]
    for record in (record.fields for record in require_valid(records)):
        if "prompt" in record:
            prompt = encode_raw(tokenizer, record["prompt"])
        else:
            prompt = encode_chat(tokenizer, record["messages"], arguments=run.chat_template_kwargs)
            prompt += encode_raw(tokenizer, record.get("lead", ""), prompt)
        cases.append(Case(record["kind"], prompt, record["reply"]))
    return cases


def shown(prompt: list[int], arm: str, budget: int) -> list[int]:
    """The end starts at a multiple of 32, so that prompts that begin alike still do."""
    if arm in ("whole", "patched"):
        return prompt
    first = budget // 2 if arm == "cut" else budget // 16
    return prompt[:first] + prompt[max((len(prompt) - budget // 2) // 32 * 32, first) :]


class Measurer:
    """What a prompt shares with the one before is not read again."""

    def __init__(self, searcher: GreedySearch, generates: bool) -> None:
        self._searcher = searcher
        self._generates = generates
        self._context = searcher.prefill(input_ids=[0])

    def __call__(self, prompt: list[int], reply: str) -> float | str:
        searcher = self._searcher
        start = self._context.head(common_start(self._context.ids, prompt[:-2]))
        self._context = searcher.prefill(input_ids=prompt[len(start) :], context=start)
        ids = encode_raw(searcher.tokenizer, reply, prompt)
        if self._generates:
            return searcher.generate([""], context=self._context, max_new_tokens=len(ids) + _SPARE_TOKENS)[0]
        return sum(searcher.score(input_ids=[ids], start=0, context=self._context)[0])


def report(cases: Sequence[Case], results: dict[str, list[float | str]]) -> None:
    numbers = defaultdict(list)
    for number, case in enumerate(cases):
        numbers[case.kind].append(number)
    kept = defaultdict(list)
    for kind, own in numbers.items():
        if "end" in results:
            totals = {arm: sum(float(values[i]) for i in own) for arm, values in results.items()}
            gain = totals["whole"] - totals["end"]
            rated = [
                arm for arm in results if arm in ("cut", "patched") and gain > 0
            ]  # With no gain, there is no scale.
            figures = {arm: 100 * (totals[arm] - totals["end"]) / gain for arm in rated}
        else:
            right = {
                arm: {i for i in own if cases[i].reply.strip() in str(values[i])} for arm, values in results.items()
            }
            figures = {arm: len(found) for arm, found in right.items()}
            # What the model cannot do with the whole text says nothing about the others.
            figures |= {f"{arm} of those": len(right[arm] & right["whole"]) for arm in right if arm != "whole"}
        print(f"{kind:18}{len(own):3} cases: " + ", ".join(f"{arm} {value:.0f}" for arm, value in figures.items()))
        for arm, value in figures.items():
            kept[arm].append(value)
    if "end" in results:
        means = {arm: fmean(map(float, values)) for arm, values in results.items()}
        print("nats a reply, against whole:", ", ".join(f"{arm} {x - means['whole']:+.1f}" for arm, x in means.items()))
        print(
            "mean, each at most 100:",
            ", ".join(f"{arm} {fmean(min(x, 100) for x in xs):.0f}" for arm, xs in kept.items()),
        )
    else:
        print(f"all {len(cases)}:", ", ".join(f"{arm} {sum(counts)}" for arm, counts in kept.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=Path, action="append", required=True, metavar="FILE", help="may be repeated")
    parser.add_argument("--generate", action="store_true")
    parser.add_argument("--stock-only", action="store_true", help="leave the patched model for a later run")
    add_model_arguments(parser, "kinds")
    args = parser.parse_intermixed_args()
    run = load_run_config(args.config, args.overrides)
    tokenizer = load_tokenizer(run)
    budget = resolve_settings(run).budget
    cases = read_cases(args.cases, tokenizer, run)
    model = load_stock_model(run)
    journal = Journal(args.out)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    journal.repair()
    known = {line["key"]: line["result"] for line in journal.read()}

    results = defaultdict(list)
    for arm in ARMS[args.generate : -1 if args.stock_only else None]:
        settings = dict(run.settings) if arm == "patched" else {"type": "origin", "onednn": True}
        measure = Measurer(GreedySearch(patch_hf(model, tokenizer=tokenizer, **settings), tokenizer), args.generate)
        for case in cases:
            prompt = shown(case.prompt, arm, budget)
            inputs = [run.path, run.dtype, run.quantization, settings, args.generate, prompt, case.reply]
            key = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]
            if key not in known:
                known[key] = measure(prompt, case.reply)
                journal.append({"key": key, "arm": arm, "kind": case.kind, "reply": case.reply, "result": known[key]})
            results[arm].append(known[key])
    report(cases, results)


if __name__ == "__main__":
    main()
