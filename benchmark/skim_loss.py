"""How much evidence a skimmed Document misses, beside one that has read the text.

python benchmark/skim_loss.py covidqa.jsonl hotpotqa.jsonl --haystack moby-dick.txt [model.dtype=bfloat16]

All texts of the files, which are as for questions.py, are joined into one, with the haystack after them.
"""

import argparse
import random
import sys
from pathlib import Path

from questions import Question, holds, read_texts
from records import add_output_argument, write_record

from inf_llm import Document
from inf_llm.apps.loading.models import load_stock_model, load_tokenizer
from inf_llm.display.progress import ProgressBar
from inf_llm.run_config import load_run_config
from inf_llm.storage.files import read_text


def joined(paths: list[Path], count: int) -> tuple[str, list[Question]]:
    """With `count` questions of each file."""
    text = ""
    chosen = []
    for path in paths:
        own = []
        for part, questions in read_texts(path, sys.maxsize):
            for question in questions:
                evidence = [(start + len(text), end + len(text)) for start, end in question.evidence]
                own.append(question._replace(evidence=evidence))
            text += part + "\n\n"
        chosen += random.Random(0).sample(own, min(count, len(own)))
    return text, chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", help="and overrides such as model.dtype=bfloat16")
    parser.add_argument("--haystack", type=Path, required=True)
    parser.add_argument("--config", default="smollm2")
    parser.add_argument("--count", type=int, default=20, help="questions of each file")
    add_output_argument(parser, "skim_loss")
    args = parser.parse_intermixed_args()
    run = load_run_config(args.config, [each for each in args.files if each.startswith("model.")])
    text, questions = joined([Path(each) for each in args.files if not each.startswith("model.")], args.count)
    text += read_text(args.haystack)
    model = load_stock_model(run)
    tokenizer = load_tokenizer(run)
    for skim in (True, False):
        with ProgressBar() as progress:
            document = Document.read(model, tokenizer, text, progress=progress, skim=skim)
        found = list(map(holds, document.find([each.question for each in questions]), questions))
        figures = {"skim": skim, "characters": len(text), "questions": len(found), "found": sum(found)}
        write_record(args.out, run, model.device, figures | {"missed": [i for i, x in enumerate(found) if not x]})


if __name__ == "__main__":
    main()
