"""Tiny random models and tokenizers."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMALL = dict(n_init=4, n_local=28, block_size=8, topk=4, exc_block_size=16)  # A budget of 64 tokens.
MIXED = dict(sliding_window=6, layer_types=["sliding_attention", "full_attention"])
FAMILIES = {
    "llama": {},
    "mistral": dict(sliding_window=128),
    "mixtral": dict(num_local_experts=4),
    "qwen2": dict(MIXED, use_sliding_window=True),
    "qwen3": {},
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "phi3": dict(partial_rotary_factor=0.5),
    "gemma2": dict(MIXED, attn_logit_softcapping=2.0, query_pre_attn_scalar=9),
    "gemma3_text": dict(MIXED, query_pre_attn_scalar=9),
    "olmo2": {},
    "granite": dict(attention_multiplier=0.2, logits_scaling=2.0),
    "smollm3": dict(no_rope_layers=[1, 0]),
    "glm4": {},
}
SHAPE = dict(
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=96,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    vocab_size=260,
    max_position_embeddings=256,
    initializer_range=0.15,  # Smaller weights make attention uniform, which hides faults of position.
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=None,
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_model(family="llama", attention="sdpa", seed=0, **overrides):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **{**SHAPE, **FAMILIES.get(family, {}), **overrides})
    return roughen(AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def roughen(model):
    """Norm weights of all ones would hide a norm that comes after the rotation."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def make_tokenizer(chat_template=CHATML, adds_bos=False, **options):
    """A token for each byte, after four special ones."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
    vocab = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    options = {"eos_token": "<|endoftext|>", "bos_token": "<s>", **options}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **options)


def random_ids(length, seed=0):
    return torch.randint(4, 260, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def left_pad(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    return dict(input_ids=ids, attention_mask=torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]))


def logits_of(model, ids, **options):
    return model(torch.tensor([ids]), **options).logits[0]


def cache_kwarg(model, cache):
    from inf_llm.hf.hooks import cache_keyword, find_decoder

    return {cache_keyword(find_decoder(model)): cache}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
