"""What test_parallel.py asks of a model: `results` in one process, and under torchrun with the model split."""

import json
import os
import sys
from pathlib import Path

import torch
from tiny import SMALL, left_pad, make_tokenizer, random_ids
from transformers import AutoModelForCausalLM

from inf_llm import BlockLookup, Document, GreedySearch, PieceStore, patch_hf
from inf_llm.hf.heads import calibration

FAMILIES = {"llama": dict(num_hidden_layers=3), "phi3": {}, "gemma3_text": {}, "deepseek_v3": {}}
ROWS = [random_ids(200), random_ids(90, 1)]


class AllHeadsAlike(BlockLookup):
    def score(self, queries, keys, layer):
        return torch.einsum("gqd,gnsd->n", queries, keys)


CASES = {
    "llama": [{}, dict(reread=0), dict(memory="index"), dict(memory="skim"), dict(lookup="paper")],
    "phi3": [dict(reread=0)],  # Its plan gives each rank all heads.
    "gemma3_text": [dict(reread=0, offload=True, block_dtype="bfloat16"), dict(lookup=AllHeadsAlike)],
}


def shorten_calibration(setattr=setattr):
    """The heads of a random model are noise, so the choice among them shows any difference between ranks."""
    setattr(calibration, "FACTS", calibration.FACTS[:3])
    setattr(calibration, "STANDS_OUT", 0)
    setattr(calibration, "_REQUEST_TRIALS", 2)


@torch.no_grad()
def results(folder, name, **loading):
    found, tokenizer = {}, make_tokenizer()
    for family, cases in CASES.items():
        model = AutoModelForCausalLM.from_pretrained(folder / family, **loading)
        for number, settings in enumerate(cases):
            pieces = PieceStore(folder / "pieces") if settings == {"reread": 0} else None  # The ranks share it.
            searcher = GreedySearch(patch_hf(model, **SMALL, **settings, tokenizer=tokenizer, pieces=pieces), tokenizer)
            generated = model.generate(
                **left_pad(ROWS), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
            )
            context = searcher.prefill(input_ids=ROWS[0])
            searcher.save_context(context, folder / f"{name}-{family}-{number}")
            loaded = searcher.load_context(folder / f"alone-{family}-{number}")
            found[f"{family} {number}"] = {
                "logits": torch.stack(generated.logits)[..., :20].tolist(),
                "scores": searcher.score(input_ids=ROWS, start=[180, 70]),
                "after a file": searcher.score(input_ids=[[5, 6, 7]], context=loaded),
                "sources": [[source.start, source.end] for source in context.stats().sources],
            }
            if (family, number) == ("llama", 1):
                found["bytes"] = context.stats().bytes
                found["sampled"] = searcher.generate(input_ids=ROWS, temperature=5, max_new_tokens=8)
                document = Document.read(model, tokenizer, "Ada keeps bees. " * 9 + "Ben keeps goats. " * 9)
                found["document"] = {
                    "found": [[each.start, each.end] for each in document.find("Who?", max_source_chars=60)[0]]
                }
    return found


def refusal(folder, **loading):
    try:
        patch_hf(AutoModelForCausalLM.from_pretrained(folder / "deepseek_v3", **loading))
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    from transformers.distributed import DistributedConfig

    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    if rank == "1":  # Only the first rank's machine has calibrated this model before.
        os.environ["INF_LLM_CACHE"] = str(folder / "empty")
    shorten_calibration()
    found = results(folder, "split", distributed_config=DistributedConfig(tp_size=2))
    found["refusal"] = refusal(folder, distributed_config=DistributedConfig(tp_size=2))
    (folder / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()
