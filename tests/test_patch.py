"""Inside the budget the stock model is the oracle, whatever way the model is called."""

import copy
import logging

import pytest
import torch
import transformers
from tiny import (
    FAMILIES,
    LATENT,
    MIXED,
    NEWER,
    SMALL,
    assert_same,
    cache_kwarg,
    left_pad,
    logits_of,
    make_model,
    random_ids,
)
from transformers import AutoModelForCausalLM, DynamicCache, TextIteratorStreamer, pipeline

from inf_llm import cache_stats, estimate_memory, patch_hf, patch_settings, unpatch_hf
from inf_llm.hf.patching import forward

ROPES = {
    "linear": dict(factor=4.0),
    "llama3": dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    "yarn": dict(factor=4.0, original_max_position_embeddings=64),
    "dynamic": dict(factor=2.0),
    "proportional": dict(partial_rotary_factor=0.5),
}
BATCH = left_pad([random_ids(40), random_ids(9, 1)])
GREEDY = dict(max_new_tokens=12, do_sample=False)


def rope(kind, theta=10000.0):
    return dict(rope_parameters=dict(ROPES.get(kind, {}), rope_type=kind, rope_theta=theta))


def assert_equals_stock(stock, **settings):
    model, real = patch_hf(copy.deepcopy(stock), **(settings or SMALL)), BATCH["attention_mask"].bool()
    assert_same(model(**BATCH).logits[real], stock(**BATCH).logits[real])
    options = dict(GREEDY, output_logits=True, return_dict_in_generate=True)
    assert_same(model.generate(**BATCH, **options).logits, stock.generate(**BATCH, **options).logits)


@pytest.mark.parametrize("attention", ["eager", None], ids=["eager", "default"])
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - NEWER))
def test_each_family(family, attention, monkeypatch):
    monkeypatch.setattr(forward, "MAX_PASS_TOKENS", 7)
    monkeypatch.setattr("inf_llm.kernels.attention._CPU_QUERY_TILE", 5)
    assert_equals_stock(make_model(family, attention))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - NEWER))
def test_origin_is_full_attention_at_any_length(family):
    stock, ids = make_model(family, "eager"), random_ids(200)
    assert_same(logits_of(patch_hf(copy.deepcopy(stock), "origin"), ids), logits_of(stock, ids))


@pytest.mark.parametrize("kind", ROPES)
def test_each_rope_type(kind):
    assert_equals_stock(make_model(**rope(kind)))


@pytest.mark.parametrize("family", ["gpt_neox", "cohere", "phi", "starcoder2", "olmo3", "gemma"])
def test_other_families_that_prove_themselves(family):
    assert_equals_stock(make_model(family, **(MIXED if family == "olmo3" else {})))


def test_layers_that_attend_twice():
    sizes = dict(num_layers=1, moe_topk=2, zero_expert_num=1, expert_ffn_hidden_size=16, ffn_hidden_size=32)
    assert_equals_stock(make_model("longcat_flash", **LATENT, **sizes))


def test_a_multimodal_wrapper_reads_text_only():
    with pytest.raises(ValueError, match="pixel_values"):
        patch_hf(make_model("gemma3"))(**BATCH, pixel_values=torch.zeros(1, 3, 28, 28))


def test_base_and_distance_scale_are_ntk_and_interpolation():
    ids, expected = random_ids(100), make_model(**rope("linear", 5e4))
    assert_same(
        logits_of(patch_hf(make_model(), "origin", base=5e4, distance_scale=0.25), ids), logits_of(expected, ids)
    )


def test_casting_does_not_round_the_frequencies():
    ids, rounded = random_ids(60), make_model().bfloat16().float()
    exact = make_model()
    exact.load_state_dict(rounded.state_dict())
    assert_same(logits_of(patch_hf(rounded, **SMALL), ids), logits_of(exact, ids))


def test_the_millionth_position_is_as_exact_as_the_hundredth():
    model, cache, ids = (
        patch_hf(make_model(), "stream-llm", n_init=0, n_local=24, block_size=8),
        DynamicCache(),
        random_ids(100),
    )
    logits_of(model, ids, **cache_kwarg(model, cache))
    far = copy.deepcopy(cache)
    row = far.layers[0].state.rows[0].body
    stored = [(tensors, {"dropped": numbers["dropped"] + 125_000}) for tensors, numbers in row.export()]
    row.truncate(0)
    row.paged[0].restore(stored)
    assert cache_stats(far)[0].tokens == 1_000_100
    assert torch.equal(
        logits_of(model, ids, **cache_kwarg(model, far)), logits_of(model, ids, **cache_kwarg(model, cache))
    )


def test_the_patch_is_local_replaceable_and_reversible(stock):
    ids, bystander = random_ids(200), AutoModelForCausalLM.from_config(stock.config).eval()
    before, of_bystander, attributes = logits_of(stock, ids), logits_of(bystander, ids), set(vars(stock))
    assert patch_settings(patch_hf(stock)).reach <= 256
    patch_hf(stock, **SMALL)
    assert torch.equal(logits_of(stock, ids), logits_of(patch_hf(make_model(), **SMALL), ids))
    assert torch.equal(logits_of(bystander, ids), of_bystander)
    twin = copy.deepcopy(stock)
    assert torch.equal(logits_of(unpatch_hf(stock), ids), before)
    assert (patch_settings(stock), set(vars(stock))) == (None, attributes)
    assert not torch.equal(logits_of(twin, ids), before)
    assert torch.equal(logits_of(unpatch_hf(twin), ids), before)


@pytest.mark.parametrize(
    "options",
    [
        dict(do_sample=True, top_k=20),
        dict(num_beams=3, num_return_sequences=2),
        dict(use_cache=False),
        dict(prefill_chunk_size=8),
    ],
    ids=str,
)
def test_ways_to_generate(stock, model, options):
    outputs = []
    for each in (stock, model):
        torch.manual_seed(0)
        outputs.append(each.generate(**BATCH, **{**GREEDY, **options}))
    assert torch.equal(*outputs)


def test_beams_past_the_budget_score_as_their_sequences_do(model):
    prompt = left_pad([random_ids(150)])
    found = model.generate(
        **prompt,
        **GREEDY,
        num_beams=3,
        num_return_sequences=3,
        length_penalty=0.0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    for sequence, score in zip(found.sequences.tolist(), found.sequences_scores, strict=True):
        cache, pieces = DynamicCache(), [sequence[:150], *([token] for token in sequence[150:-1])]
        logits = torch.stack([logits_of(model, piece, **cache_kwarg(model, cache))[-1] for piece in pieces])
        assert_same(logits.log_softmax(-1)[range(12), sequence[150:]].sum(), score)


def test_continuing_from_a_cache(stock, model):
    cache, ids = DynamicCache(config=model.config), torch.tensor([random_ids(40)])
    model(ids[:, :25], **cache_kwarg(model, cache))
    assert torch.equal(model.generate(ids, **GREEDY, **cache_kwarg(model, cache)), stock.generate(ids, **GREEDY))


def test_streamer_and_pipeline(stock, model, tokenizer):
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    results = []
    for each in (stock, model):
        streamer = TextIteratorStreamer(tokenizer)
        each.generate(torch.tensor([random_ids(20)]), streamer=streamer, **GREEDY)
        generator = pipeline("text-generation", model=each, tokenizer=tokenizer, device="cpu")
        results.append(("".join(streamer), generator(["hello there", "hi"], batch_size=2, **GREEDY)))
    assert results[0] == results[1]


def test_a_bare_decoder_embeddings_and_extra_outputs(monkeypatch):
    monkeypatch.setattr(forward, "MAX_PASS_TOKENS", 7)
    stock = make_model("mixtral").model
    options = dict(inputs_embeds=torch.randn(2, 30, 64), output_hidden_states=True, output_router_logits=True)
    decoder = patch_hf(copy.deepcopy(stock), **SMALL)
    actual, expected = decoder(**options), stock(**options)
    for name in ("last_hidden_state", "hidden_states", "router_logits"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=1e-4)
    assert isinstance(decoder(**options, return_dict=False), tuple)


@pytest.mark.parametrize("patch_first", [True, False])
def test_device_map(stock, tmp_path, patch_first):
    from accelerate import dispatch_model

    model = patch_hf(make_model(), **SMALL) if patch_first else make_model()
    places = {
        name: "cpu" for name in ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    }
    dispatch_model(model, {**places, "model.layers.1": "disk"}, offload_dir=tmp_path)
    model, ids = model if patch_first else patch_hf(model, **SMALL), random_ids(200)
    assert_same(logits_of(model, ids), logits_of(patch_hf(make_model(), **SMALL), ids))
    assert_same(logits_of(unpatch_hf(model), ids), logits_of(stock, ids))


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    return get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    ).eval()


@pytest.mark.parametrize("patch_first", [True, False])
def test_peft(stock, patch_first):
    model = with_lora(patch_hf(make_model(), **SMALL)) if patch_first else patch_hf(with_lora(make_model()), **SMALL)
    merged, ids = patch_hf(with_lora(stock).merge_and_unload(), **SMALL), torch.tensor([random_ids(200)])
    assert torch.equal(model.generate(input_ids=ids, **GREEDY), merged.generate(ids, **GREEDY))
    assert_same(model(input_ids=ids, labels=ids).loss, merged(ids, labels=ids).loss)


def gradients(model, ids, checkpointing):
    model.train()
    if checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    with torch.enable_grad():
        model(ids, labels=ids).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_inside_the_budget(stock, model, checkpointing):
    ids = torch.tensor([random_ids(50)])
    assert_same(gradients(model, ids, checkpointing), gradients(stock, ids, False))


def test_checkpointing_recomputes_the_same_lookups(model):
    ids = torch.tensor([random_ids(200)])
    assert_same(gradients(copy.deepcopy(model), ids, True), gradients(model, ids, False))


def test_projections_without_a_float_weight(stock):
    class Packed(torch.nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.register_buffer("codes", (linear.weight * 100).to(torch.int8))

        def forward(self, x):
            return x @ self.codes.T.float() / 100

    for layer in stock.model.layers:
        layer.self_attn.q_proj, layer.self_attn.k_proj = Packed(layer.self_attn.q_proj), Packed(layer.self_attn.k_proj)
    assert_equals_stock(stock)


def test_phi3_keeps_its_cache_past_its_short_window():
    factors = dict(
        rope_type="longrope", rope_theta=1e4, short_factor=[1.5] * 4, long_factor=[9.0] * 4, partial_rotary_factor=0.5
    )
    stock = make_model("phi3", original_max_position_embeddings=96, rope_parameters=factors)
    assert_equals_stock(stock)
    model, cache = patch_hf(stock, **SMALL), DynamicCache()
    model.generate(torch.tensor([random_ids(90)]), **GREEDY, **cache_kwarg(model, cache))
    assert cache_stats(cache)[0].tokens == 101


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("gpt2", {}, "GPT2LMHeadModel.*rotary"),
        ("llama4_text", dict(intermediate_size_mlp=32, num_local_experts=2), "Llama4ForCausalLM.*chunked_attention"),
        ("mamba2", dict(num_heads=8, n_groups=1, state_size=4, attention="eager"), "Mamba2ForCausalLM.*attention"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "Gemma3ForCausalLM.*not causal"),
    ],
)
def test_models_that_would_be_wrong_are_refused_and_left_alone(family, options, reason):
    stock, ids = make_model(family, **options), random_ids(20)
    before = logits_of(stock, ids)
    with pytest.raises(ValueError, match=reason):
        patch_hf(stock)
    assert torch.equal(logits_of(stock, ids), before)


def test_an_untested_family_that_would_differ_is_refused():
    stock = make_model("starcoder2")

    def hide_first_key(module, args, kwargs):
        if kwargs["hidden_states"].shape[1] == 20:
            return args, {**kwargs, "attention_mask": torch.eye(20, dtype=torch.bool)[None, None]}
        return None

    stock.model.layers[0].self_attn.register_forward_pre_hook(hide_first_key, with_kwargs=True)
    with pytest.raises(ValueError, match="would differ"):
        patch_hf(stock)
    assert patch_settings(stock) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(n_locl=8), "did you mean 'n_local'"),
        (dict(block_size=-1), "block_size must be"),
        (dict(topk=2.5), "topk must be"),
        (dict(type="streaming"), "type must be one of"),
        (dict(n_local=128, topk=64), "n_local.*topk.*trained window of 256"),
        (dict(n_local=300, repr_topk=4), "n_local=300"),
    ],
)
def test_bad_settings_leave_the_earlier_patch(model, settings, message):
    ids = random_ids(100)
    before = logits_of(model, ids)
    with pytest.raises(ValueError, match=message):
        patch_hf(model, **settings)
    assert torch.equal(logits_of(model, ids), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(output_attentions=True), "output_attentions"),
        (dict(attention_mask=torch.ones(1, 1, 6, 6)), "attention_mask must be"),
        (dict(position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]])), "packed"),
    ],
)
def test_calls_that_cannot_be_served(model, options, message):
    with pytest.raises(ValueError, match=message):
        logits_of(model, random_ids(6), **options)


@pytest.mark.parametrize("option", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_are_refused_before_the_prompt_is_read(stock, model, option):
    cache, drafts = DynamicCache(), {option: stock if option == "assistant_model" else 4}
    with pytest.raises(ValueError, match="drafts change what is retrieved"):
        model.generate(**left_pad([random_ids(150)]), **GREEDY, **drafts, **cache_kwarg(model, cache))
    assert cache.get_seq_length() == 0


def test_caches_do_not_cross_between_patched_and_stock(stock, model):
    for first, second, message in ((stock, model, "unpatched model"), (model, stock, "patched with inf_llm")):
        cache = DynamicCache()
        logits_of(first, [5, 6], **cache_kwarg(first, cache))
        with pytest.raises(ValueError, match=message):
            logits_of(second, [7], **cache_kwarg(second, cache))


def test_an_interrupted_step_leaves_no_trace_but_in_its_own_cache(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    first, cache = logits_of(model, random_ids(200)), DynamicCache()
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        logits_of(model, [4], **cache_kwarg(model, cache))
    assert torch.equal(logits_of(model, random_ids(200)), first)
    with pytest.raises(ValueError, match="interrupted"):
        logits_of(model, [5], **cache_kwarg(model, cache))


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_a_100_000_token_prompt(caplog):
    model, widths, heads = patch_hf(make_model(), exc_block_size=64), [], []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    model.lm_head.register_forward_pre_hook(lambda _, args: heads.append(args[0].shape[1]))
    transformers.logging.add_handler(caplog.handler)
    with caplog.at_level(logging.WARNING):
        output = model.generate(torch.tensor([random_ids(100_000)]), do_sample=False)
    transformers.logging.remove_handler(caplog.handler)
    assert output[0, :-20].tolist() == random_ids(100_000)
    assert set(heads) == {1}
    assert max(widths) <= forward.MAX_PASS_TOKENS
    assert "maximum length" not in caplog.text


@pytest.mark.parametrize("settings", [{}, dict(block_dtype="int8", index_bits=4), dict(repr_topk=2)], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_costs_can_be_read_and_foretold(family, settings):
    model, cache = patch_hf(make_model(family), **SMALL, **settings), DynamicCache()
    logits_of(model, random_ids(1000), **cache_kwarg(model, cache))
    (stats,) = cache_stats(cache)
    assert (stats.tokens, stats.blocks_stored, stats.blocks_retrieved) == (1000, 121, 3 if stats.sources else 4)
    assert estimate_memory(model, 1000).total == pytest.approx(stats.bytes_per_token * 1000, rel=0.1)


def test_a_real_model_inside_the_budget(real):
    model, tokenizer = real
    ids = tokenizer.encode("The river rose in the night, and by morning the lower fields were a lake. " * 8)

    def prefill_and_decode():
        cache = cache_kwarg(model, DynamicCache())
        return torch.cat([logits_of(model, piece, **cache) for piece in (ids, *([token] for token in ids[:8]))])

    expected = prefill_and_decode()
    patch_hf(model)
    assert_same(prefill_and_decode(), expected)
