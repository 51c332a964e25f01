"""Prefill and decoding beside llama.cpp, with the same weights and threads. The two take turns in one process.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
    python benchmark/peer.py --lengths 2000,16384,65536
    python benchmark/peer.py --lengths 2000 --config smollm3

That builds llama.cpp for this processor. It attends to every token, and keeps its default cache of fp16. Its weights
are fp32, or Q8_0 or Q4_0 as the config is quantized. Like ours, the vocabulary then has 8 bits.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import torch
from records import add_model_arguments, numbers, seconds, write_record
from transformers import PreTrainedModel

from inf_llm import GreedySearch, patch_hf, unpatch_hf
from inf_llm.apps.loading.models import load_model, load_stock_model, load_tokenizer
from inf_llm.run_config import load_run_config

SPELLS = 5
SPELL = 16


def write_gguf(model: PreTrainedModel, path: Path, quantization: str | None) -> None:
    """A Llama's or a SmolLM3's weights, with no tokenizer."""
    config = model.config
    writer = gguf.GGUFWriter(path, model.config.model_type)
    if config.model_type not in ("llama", "smollm3") or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("this converts only a Llama or a SmolLM3 with default rope")
    head_dim = config.hidden_size // config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns adjacent channels together.
            weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        is_in_4_bits = quantization == "int4" and ".layers." in name
        kind = gguf.GGMLQuantizationType["Q4_0" if is_in_4_bits else "Q8_0"]
        if not quantization or weight.ndim != 2:
            kind = gguf.GGMLQuantizationType["F32"]
        stored = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer_seconds(peer: llama_cpp.Llama, pieces: list[list[int]]) -> float:
    began = time.perf_counter()
    for piece in pieces:
        peer.eval(piece)
    return time.perf_counter() - began


def race(searcher: GreedySearch, peer: llama_cpp.Llama, length: int) -> dict[str, float]:
    ids = torch.randint(searcher.model.config.vocab_size, (length,)).tolist()
    peer.reset()
    peer_prefill = 0.0

    def catch_up(done: int, total: int) -> None:
        nonlocal peer_prefill
        peer_prefill += peer_seconds(peer, [ids[peer.n_tokens : done]])

    # Barring the end tokens would cost time, so a reply that ends early just gives fewer spells.
    began = time.perf_counter()
    pieces = searcher.stream(input_ids=[ids], max_new_tokens=999, progress=catch_up)
    next(pieces)
    prefill = time.perf_counter() - began - peer_prefill
    spells = []
    for _ in range(SPELLS):
        began = time.perf_counter()
        if tokens := [[piece.token] for _, piece in zip(range(SPELL), pieces, strict=False)]:
            spells.append([spent / len(tokens) for spent in (time.perf_counter() - began, peer_seconds(peer, tokens))])
    ours, theirs = map(statistics.median, zip(*spells, strict=True))
    return {
        "length": length,
        "prefill_tokens_per_s": round(length / prefill, 1),
        "peer_prefill_tokens_per_s": round(length / peer_prefill, 1),
        "decode_ms_per_step": round(1000 * ours, 1),
        "peer_decode_ms_per_step": round(1000 * theirs, 1),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=numbers, default="2000,16384,65536")
    parser.add_argument("--layers", type=int, help="keep only the first of the model's layers, on both sides")
    parser.add_argument("--flash-attention", action=argparse.BooleanOptionalAction, default=True, help="for llama.cpp")
    parser.add_argument("--passes", type=numbers, default="", help="also time one pass of each of these lengths")
    add_model_arguments(parser, "peer")
    args = parser.parse_args()
    run = load_run_config(args.config, args.overrides, device="cpu")
    model = load_model(run)
    if args.layers:
        del unpatch_hf(model).model.layers[args.layers :]
        model.config.num_hidden_layers = args.layers
        patch_hf(model, **run.settings)
    searcher = GreedySearch(model, load_tokenizer(run))
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        original = load_stock_model(replace(run, quantization=None, dtype="auto")) if run.quantization else model
        del original.model.layers[model.config.num_hidden_layers :]
        original.config.num_hidden_layers = model.config.num_hidden_layers
        write_gguf(original, path, run.quantization)
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": args.flash_attention}
        peer = llama_cpp.Llama(str(path), n_ctx=max(args.lengths) + 256, use_mmap=False, verbose=False, **options)
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, 64))
    peer.eval(ids[0].tolist())
    logits = torch.tensor(llama_cpp.llama_get_logits(peer.ctx)[: model.config.vocab_size])
    agreement = float(torch.stack([logits, model(ids).logits[0, -1].float()]).corrcoef()[0, 1])
    if agreement < {None: 0.999, "int8": 0.97, "int4": 0.7}[run.quantization]:
        raise SystemExit(f"the two are not the same model: their logits correlate by {agreement:.3f}")
    searcher.generate(input_ids=ids, max_new_tokens=2)  # Compiles our kernels.
    case = {"layers": model.config.num_hidden_layers, "peer": llama_cpp.__version__, "peer_options": options}
    for length in args.lengths:
        write_record(args.out, run, model.device, race(searcher, peer, length) | case)
    for length in args.passes:
        one_pass = partial(model, torch.randint(model.config.vocab_size, (1, length)), logits_to_keep=1)
        best = min(seconds(one_pass) for _ in range(3))
        write_record(args.out, run, model.device, {"pass": length, "ms": round(1000 * best, 1)})


if __name__ == "__main__":
    main()
