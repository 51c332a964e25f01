"""inf-llm explain, for a record of a run."""

from __future__ import annotations

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from ..apps.evaluation.opening import Opened
from ..apps.evaluation.plugins import run_plugins
from ..display.progress import ProgressBar
from ..storage.json_files import Json, json_line
from .terminal import say

_SHOWN = 1500  # Characters of each end of a long prompt, as text.


def run(args: argparse.Namespace, as_text: bool) -> None:
    """All that needs no model comes first."""
    opened = Opened.at(Path(args.file), args.task, args.record or 1)
    run_plugins(args.plugin)

    from ..apps.evaluation.predictors import Predictor
    from ..apps.loading.models import load_stock_model, load_tokenizer, patch_for
    from ..hf.text.tokens import encode_text

    first = next(iter(opened.lines))
    arms = {name: opened.arm(name) for name in opened.lines}
    loading = replace(arms[first].run, trust_remote_code=args.trust_remote_code)  # A manifest cannot grant that.
    tokenizer = load_tokenizer(loading)
    work = opened.work(first, lambda text: len(encode_text(tokenizer, text)))
    sample = work.samples[opened.index]
    prompt = work.template.format_map(sample.slots)
    require_evidence(args.evidence, prompt)
    if as_text:
        say(f"{_both_ends(prompt)}\n\nExpected: {sample.labels['answers']}")
        for name, line in opened.lines.items():
            say(f"{name} (score {line.get('score')}, read by {line.get('read_by')}): {line['pred']!r}")
    model = load_stock_model(loading)
    results: Json = {}
    for name, arm in arms.items():
        results[name] = dict(opened.lines[name])
        if arm.method != "attention" or results[name].get("error") or results[name].get("read_by") == "exact":
            continue
        predictor = Predictor(patch_for(arm.run, model, tokenizer, None), tokenizer, arm, 1)
        with ProgressBar(name, transient=True) as progress:
            view = predictor.explain(work, sample, [*sample.evidence, *args.evidence], progress)
        results[name]["explanation"] = asdict(view)
        if as_text:
            say(f"\n== What {name} saw\n{view}")
    if not as_text:
        print(json_line({"task": opened.task, "prompt": prompt, "arms": results}), end="")


def require_evidence(quotations: list[str], prompt: str) -> None:
    if absent := [quotation for quotation in quotations if not quotation.strip() or quotation not in prompt]:
        raise ValueError(f"the evidence {absent[0]!r:.60} is not in the prompt")


def _both_ends(prompt: str) -> str:
    if (hidden := len(prompt) - 2 * _SHOWN) < _SHOWN:
        return prompt
    return f"{prompt[:_SHOWN]}\n\n[{hidden:,} more characters, which --json gives]\n\n{prompt[-_SHOWN:]}"
