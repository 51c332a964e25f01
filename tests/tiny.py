"""Tiny random models and tokenizers."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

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
LINEAR = dict(num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2)
DELTA = dict(LINEAR, linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)
MAMBA = dict(mamba_n_heads=8, mamba_d_head=16, mamba_d_state=4, mamba_chunk_size=16)
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
SHARED = dict(
    num_hidden_layers=4,
    layer_types=MIXED["layer_types"] * 2,
    sliding_window=6,
    num_kv_shared_layers=2,
    vocab_size_per_layer_input=260,
    hidden_size_per_layer_input=8,
    initializer_range=0.05,  # These do not scale their logits.
)
LATENT = dict(
    EXPERTS,
    num_key_value_heads=4,
    kv_lora_rank=24,
    q_lora_rank=16,
    qk_rope_head_dim=8,
    head_dim=8,
    qk_nope_head_dim=12,
    v_head_dim=20,
    n_routed_experts=4,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=1,
)
SECTIONS = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], mrope_interleaved=True)
SCALED = dict(
    rope_type="yarn", rope_theta=1e4, factor=16.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.3
)
NEWER = {
    "qwen3_5_text": dict(DELTA, rope_parameters=dict(SECTIONS, partial_rotary_factor=0.5)),
    "qwen3_next": dict(DELTA, **EXPERTS, num_experts=4, shared_expert_intermediate_size=32),
    "lfm2": dict(num_hidden_layers=4, layer_types=["conv", "full_attention"] * 2),
    "granitemoehybrid": dict(LINEAR, **MAMBA, num_local_experts=4, shared_intermediate_size=32),
    "falcon_h1": dict(MAMBA, mamba_d_ssm=128),
    "nemotron_h": dict(
        num_hidden_layers=4,
        layers_block_type=["linear_attention", "full_attention", "mlp", "full_attention"],
        mamba_num_heads=8,
        mamba_head_dim=16,
        ssm_state_size=4,
        n_groups=2,
        chunk_size=16,
        time_step_min=1e-9,  # transformers 5.17 applies it to several tokens but not to one, and so contradicts itself.
        time_step_floor=0.01,
    ),
    "gemma3n_text": dict(SHARED, activation_sparsity_pattern=[0.0] * 4, laurel_rank=4),
    "gemma4_text": dict(SHARED, global_head_dim=32),
    "ministral3": dict(rope_parameters=SCALED),
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "glm4_moe_lite": LATENT,
    "gpt_oss": dict(MIXED, num_local_experts=4, num_experts_per_tok=2),
}
FAMILIES |= NEWER
VISION = dict(
    hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14
)
QWEN_VISION = dict(
    hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=64, deepstack_visual_indexes=[]
)
WRAPPERS = {  # Each with its text decoder.
    "gemma3": (FAMILIES["gemma3_text"], dict(vision_config=VISION, mm_tokens_per_image=4)),
    "gemma4": (dict(NEWER["gemma4_text"], attention_k_eq_v=True, num_global_key_value_heads=1), {}),
    "qwen3_vl": (dict(rope_parameters=dict(SECTIONS, mrope_section=[4, 2, 2])), dict(vision_config=QWEN_VISION)),
    "qwen3_5": (NEWER["qwen3_5_text"], dict(vision_config=QWEN_VISION)),
    "mistral3": (
        dict(NEWER["ministral3"], model_type="ministral3"),
        dict(vision_config=dict(VISION, model_type="pixtral")),
    ),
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
    attention = "eager" if family == "gpt_oss" else attention  # It has no other on a CPU.
    if family in WRAPPERS:
        text, others = copy.deepcopy(WRAPPERS[family])
        config = AutoConfig.for_model(family, text_config={**SHAPE, **text, **overrides}, **others)
        return roughen(AutoModelForImageTextToText.from_config(config, attn_implementation=attention))
    config = AutoConfig.for_model(family, **copy.deepcopy({**SHAPE, **FAMILIES.get(family, {}), **overrides}))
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


def sentencepiece_style():
    pieces = ["<unk>", "▁", "▁▁", "▁▁▁▁", *"defrtun:()x1", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "▁"), ("▁▁", "▁▁")], byte_fallback=True)
    )
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core)


def random_ids(length, seed=0):
    return torch.randint(4, 260, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def left_pad(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    return dict(input_ids=ids, attention_mask=torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]))


def logits_of(model, ids, **options):
    return model(torch.tensor([ids]), **options).logits[0]


def cache_kwarg(model, cache):
    from inf_llm.hf.model.hooks import cache_keyword, find_decoder

    return {cache_keyword(find_decoder(model)): cache}


def measured(heads):
    """Stands in for a calibration, which yields its progress and returns what it found."""
    yield 1, 1
    return heads


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
