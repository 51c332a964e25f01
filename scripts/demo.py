"""One batch: a short prompt, and one that is longer than the model's trained window."""

import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inf_llm import GreedySearch, patch_hf
from inf_llm.cli.terminal import say
from inf_llm.display.progress import ProgressBar
from inf_llm.hf.heads.filler import filler_sentences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = "The name of the harbour master's cat is Marzipan."


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    patch_hf(model, budget=2112, tokenizer=tokenizer)

    sentences = filler_sentences(random.Random(0))
    story = [next(sentences) for _ in range(1000)]
    story.insert(150, FACT)
    questions = ["What is the capital of France?", "What is the name of the harbour master's cat?"]
    prompts = [questions[0], f"{' '.join(story)}\n\n{questions[1]}"]
    lengths = [len(tokenizer.encode(prompt, verbose=False)) for prompt in prompts]
    say(f"{MODEL} was trained on {model.config.max_position_embeddings:,} tokens.")
    say(f"Near the start of the second prompt we hide: {FACT}\n")

    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    with ProgressBar() as progress:
        answers = GreedySearch(model, tokenizer).generate(chats, max_new_tokens=32, progress=progress)
    for length, question, answer in zip(lengths, questions, answers, strict=True):
        say(f"\n[{length:,} tokens] {question}\n{answer}")


if __name__ == "__main__":
    main()
