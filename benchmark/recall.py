"""Recall of attention alone: 24 similar facts are spread through a text, and the model is asked for each.

    python benchmark/recall.py --haystack BOOK.txt --config smollm2 [model.block_dtype=int8 ...]

Each question follows the end of the text in one prompt, and the model words its answer freely.
"""

import argparse
import random
from pathlib import Path

from records import add_model_arguments, write_record

from inf_llm import GreedySearch
from inf_llm.apps.evaluation.haystacks import sentences_of, take_tokens
from inf_llm.apps.loading.models import load_model, load_tokenizer
from inf_llm.chat_format.prompts import common_start, encode_chat
from inf_llm.hf.text.tokens import encode_text
from inf_llm.run_config import load_run_config
from inf_llm.storage.files import read_text

# Model-written.
TOPICS = [
    "door code of the bakery",
    "badge number of the nurse",
    "price of the piano",
    "flight number to Lisbon",
    "locker code at the gym",
    "population of the village",
    "invoice number for the roof",
    "mileage of the truck",
    "catalogue number of the painting",
    "phone extension of the dentist",
    "weight of the statue",
    "order number for the shoes",
    "height of the volcano",
    "membership number at the library",
    "registration of the motorcycle",
    "score of the chess champion",
    "batch number of the vaccine",
    "account number of the farmer",
    "length of the tunnel",
    "tracking number of the parcel",
    "salary of the architect",
    "model number of the printer",
    "booking code for the hotel",
    "frequency of the radio station",
]
LAST_FACT_AT = 0.88  # Of the text, so that no fact is in the window.
TEXT_IN_PROMPT = 128  # Tokens of the text's end that are read together with each question.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--haystack", type=Path, help="(default: generated filler)")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--seed", type=int, default=0)
    add_model_arguments(parser, "recall")
    args = parser.parse_args()
    run = load_run_config(args.config, args.overrides)
    rng = random.Random(args.seed)
    tokenizer = load_tokenizer(run)
    model = load_model(run)

    filler = sentences_of(read_text(args.haystack) if args.haystack else None, rng)
    sentences = take_tokens(filler, args.tokens, lambda text: len(encode_text(tokenizer, text)))
    facts = {topic: str(rng.randrange(10000, 100000)) for topic in rng.sample(TOPICS, len(TOPICS))}
    for i, (topic, value) in enumerate(facts.items(), 1):
        sentences.insert(int(LAST_FACT_AT * len(sentences) * i / len(facts)), f"The {topic} is {value}.")
    text = " ".join(sentences)
    prompts = [
        encode_chat(tokenizer, [{"role": "user", "content": f"{text}\n\nWhat is the {topic}?"}]) for topic in facts
    ]

    searcher = GreedySearch(model, tokenizer)
    shared = common_start(*prompts[:2]) - TEXT_IN_PROMPT
    context = searcher.prefill(input_ids=prompts[0][:shared])
    answers = searcher.generate(input_ids=[ids[shared:] for ids in prompts], context=context, max_new_tokens=32)
    right = sum(value in answer for value, answer in zip(facts.values(), answers, strict=True))
    case = {"haystack": args.haystack and args.haystack.name, "tokens": len(prompts[0]), "seed": args.seed}
    result = {"right": right, "of": len(facts), "bytes_per_token": round(context.stats().bytes_per_token)}
    write_record(args.out, run, model.device, case | result)


if __name__ == "__main__":
    main()
