"""A researcher's study: a sweep, a paired report, a lookup of one's own, an explanation, another's harness."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny import CHATML, SMALL, assert_same, left_pad, logits_of, make_model, make_tokenizer, random_ids

from inf_llm import BlockLookup, GreedySearch, patch_hf
from inf_llm.apps.evaluation import execution
from inf_llm.apps.evaluation.plan import Choices, assign
from inf_llm.apps.evaluation.tasks import TASKS
from inf_llm.cli import main
from inf_llm.rows.ways.retrieve import RetrieveBeforeLookup


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def report(*words):
    assert main(["report", *words]) == 0
    return list(csv.DictReader(Path("report/report.csv").read_text("utf-8-sig").splitlines()))


def test_a_sweep_loads_once_shards_resumes_and_is_reported(model_dir, monkeypatch):
    loads, load = [], execution.load_stock_model
    monkeypatch.setattr(execution, "load_stock_model", lambda run: loads.append(1) or load(run))
    command = ["eval", "--model", model_dir, "--tasks", "probe_passkey", "--lengths", "900", "--limit", "2"]
    command += [
        "--max-new-tokens",
        "2",
        "--out",
        "runs",
        "--sweep",
        "model.budget=400,600",
        "--sweep",
        "method=attention,bm25",
    ]
    for rank in "01":
        assert main([*command, "--world-size", "2", "--rank", rank]) == 0
    before = {path: path.read_bytes() for path in Path("runs").glob("*/*.jsonl")}
    assert (main(command), len(loads), len(before)) == (0, 2, 4)
    assert before == {path: path.read_bytes() for path in before}
    for budget in (400, 600):
        lengths = [line["token_length"] for line in lines_of(f"runs/budget={budget},method=bm25/probe_passkey.jsonl")]
        assert budget / 2 < min(lengths) <= max(lengths) <= budget
    rows = report("runs", "--baseline", "budget=600,method=bm25")
    assert ([row["budget"] for row in rows], rows[0]["evidence_seen"]) == (["600", "400", "400", "600"], "100.0")
    assert all(float(row["peak_gib"]) > 0 for row in rows)
    path = Path("runs/budget=400,method=bm25/manifest.json")
    for times, shown in (({"probe_passkey": 1.5}, "3.0"), ({"probe_passkey": 0.01}, "0.0"), ({}, "")):
        manifest = json.loads(path.read_text())
        manifest["processes"] = [each | {"task_seconds": times} for each in manifest["processes"]]
        path.write_text(json.dumps(manifest))
        assert report(str(path.parent))[0]["seconds"] == shown
    assert Path("report/score_by_budget.pdf").read_bytes().startswith(b"%PDF")
    assert main([*command[:-4], "--out", "blind", "model.budget=400", "model.type=stream-llm"]) == 0
    assert [line["evidence_seen"] for line in lines_of("blind/probe_passkey.jsonl")] == [0, 1]


def test_runs_are_paired_on_shared_records_and_names_stay_text():
    name, prompts = "=1+1 *a* _b_ $c & [d](e)", "\x1b[2J![x](http://y)"
    right = {"base": [0, 1, 0, 1, 0, 1], name: [1, 1, 1, 1]}
    for run, marks in right.items():
        lines = [{"pred": f"w{i}" * mark, "answers": [f"w{i}"], "prompts": prompts} for i, mark in enumerate(marks)]
        write(f"{run}/hotpotqa.jsonl", lines[::-1])
    base, other = report(*right)
    assert (base["records"], base["score"], other["run"]) == ("4", "50.0", "'" + name)
    assert [float(other[f"difference{end}"]) for end in ("", "_low", "_high")] == pytest.approx([50, -20, 87], abs=4)
    markdown, latex = (Path(f"report/report.{kind}").read_text() for kind in ("md", "tex"))
    assert "compared on the 4 that they share" in markdown
    assert r"\*a\* \_b\_ \$c \& \[d\](e)" in markdown
    assert r"\\x1b\[2J\!\[x\](http\://y)" in markdown
    assert r"\_b\_ \$c \& {[}d{]}(e)" in latex


def test_a_resumed_run_is_the_same_run(model_dir, capsys):
    shutil.copytree(model_dir, "model")
    write(
        "hotpotqa.jsonl",
        [{"context": "c" * 300, "input": "Who?", "answers": ["a"], "prompt": "p" * 300, "text": 1, "error": 2}],
    )
    commands = (
        ["eval", "--data", "hotpotqa.jsonl", "--out", "pred_e/run"],
        ["generate", "--input", "hotpotqa.jsonl", "--output", "out"],
    )

    def both(*words):
        return [
            main([*command, "--model", "model", "--max-new-tokens", "2", "max_len=280", *words]) for command in commands
        ]

    assert (both(), both("truncation=middle"), both("truncation=middle")) == ([1, 1], [0, 0], [0, 0])
    (line,) = lines_of("out")
    assert (line["input_text"], line["input_error"], "error" in line, line["finish_reason"]) == (1, 2, False, "length")
    assert isinstance(json.loads(Path("pred_e/run/result.json").read_text())["hotpotqa"], float)
    assert both("truncation=middle", "--max-new-tokens", "3") == [2, 2]
    make_model(max_position_embeddings=1024, seed=1).save_pretrained("model")
    assert both("truncation=middle") == [2, 2]
    errors = capsys.readouterr().err
    assert (errors.count("max_new_tokens was 2 and is now 3"), errors.count("weights was")) == (2, 2)


def test_generate_samples_alike_in_shards_and_resumes_an_output_with_no_note(model_dir):
    write("in", [{"prompt": "a long prompt. " * 40}] * 3)
    command = [
        "generate",
        "--model",
        model_dir,
        "--input",
        "in",
        "model.budget=256",
        "--max-new-tokens",
        "6",
        "--temperature",
        "1",
        "--seed",
        "1",
    ]
    assert main([*command, "--output", "alone"]) == 0
    for rank in "10":
        assert main([*command, "--output", "shared", "--rank", rank, "--world-size", "2"]) == 0
    assert lines_of("alone") == lines_of("shared")
    assert len({line["text"] for line in lines_of("alone") if line["sources"]}) == 3
    write("old", lines_of("alone")[:1])
    assert main([*command, "--output", "old"]) == 2  # Only the first release wrote no note, and it read another way.
    assert main([*(word.replace("=256", "=700") for word in command), "--output", "old"]) == 0
    assert ["sources" in line for line in lines_of("old")] == [True, False, False]


def test_a_huge_prompt_is_cut_for_the_cost_of_what_is_kept(model_dir, monkeypatch):
    from transformers import PreTrainedTokenizerBase

    sizes, encode, text = [], PreTrainedTokenizerBase.encode, "".join(f"{i} " for i in range(400_000))
    monkeypatch.setattr(
        PreTrainedTokenizerBase, "encode", lambda self, x, **more: sizes.append(len(x)) or encode(self, x, **more)
    )
    write("in", [{"prompt": text}, {"prompt": text[:48] + text[-48:]}])
    command = [
        "generate",
        "--model",
        model_dir,
        "--input",
        "in",
        "--output",
        "out",
        "--max-new-tokens",
        "4",
        "max_len=100",
    ]
    assert (main(command), main([*command, "truncation=middle"])) == (1, 0)
    assert (len({line["text"] for line in lines_of("out")}), sum(sizes) < 20_000) == (1, True)


def test_arrow_folders_a_fixed_date_and_a_reply_limit_beyond_max_len(model_dir, monkeypatch):
    import datasets

    datasets.Dataset.from_list([{"context": "1 + 2", "input": "", "answer": [1, 3]}]).save_to_disk("data/math_calc")
    Path("template").write_text(
        "{{ raise_exception('today') if strftime_now('%Y') != '2025' and messages[0].content[1] }}" + CHATML
    )
    flags = ["--model", model_dir, "--chat-template", "template", "max_len=1000", "model.type=origin"]
    assert main(["eval", "--data", "data", "--out", "run", *flags]) == 0
    assert json.loads(Path("run/manifest.json").read_text())["config"]["date"] == "2025-01-01"


def test_the_official_key_keeps_its_quotes():
    write("kv_retrieval.jsonl", [{"context": "{}", "input": 'Key: "ab-12"\nThe value is: ', "answer": "x"}])
    Path("prompts.json").write_text(json.dumps({"kv_retrieval": "Find {key}. {context}"}))
    work = assign(TASKS["kv_retrieval"], Choices(data=Path("kv_retrieval.jsonl"), prompts="prompts.json"), len)
    assert work.template.format_map(work.samples[0].slots) == 'Find "ab-12". {}'


class Earliest(BlockLookup):
    def score(self, queries, keys, layer):
        return -torch.arange(keys.shape[1])


class BestKey(BlockLookup):
    def score(self, queries, keys, layer):
        return torch.einsum("gqd,gnsd->gnqs", queries, keys).amax((2, 3))


def test_a_lookup_of_ones_own_runs_batched_and_is_explained(tokenizer):
    model, rows = patch_hf(make_model(), **SMALL, lookup=BestKey), [random_ids(150), random_ids(111, 1)]
    assert_same(
        model(**left_pad(rows), logits_to_keep=20).logits,
        torch.stack([logits_of(model, ids, logits_to_keep=20) for ids in rows]),
    )
    seen = GreedySearch(patch_hf(model, **SMALL, lookup=Earliest), tokenizer).prefill(input_ids=rows[0]).explain()
    assert (seen.sinks, seen.window, seen.sources) == ((0, 4), (116, 150), ())
    assert seen.retrieved == {layer: [[(4, 36)]] * 2 for layer in (0, 1)}


def test_a_stored_view_keeps_its_number_of_blocks(tokenizer, monkeypatch):
    searcher = GreedySearch(patch_hf(make_model(), **SMALL, lookup=BestKey, reread=8, tokenizer=tokenizer), tokenizer)
    ids, reply = random_ids(200), random_ids(5, 1)

    def scores(context):
        return torch.tensor(searcher.score(input_ids=[reply], start=0, context=context))

    with monkeypatch.context() as earlier:
        earlier.setattr(RetrieveBeforeLookup, "_blocks_beside", lambda way, search, found: 1)
        context = searcher.prefill(input_ids=ids)
        searcher.save_context(context, "context.safetensors")
        then = scores(context)
    assert_same(scores(searcher.load_context("context.safetensors")), then)
    assert (scores(searcher.prefill(input_ids=ids)) - then).abs().max() > 1e-3


def test_only_a_plugin_brings_code_to_the_commands(model_dir, capsys):
    Path("mine.py").write_text("import inf_llm, test_study\ninf_llm.register_lookup('mine', test_study.Earliest)")
    Path("mine.yaml").write_text("model: {lookup: mine, topk: 2}")
    Path("prompt").write_text("word " * 200)
    command = ["explain", "prompt", "--model", model_dir, "--config", "mine.yaml", "--plot", "seen.svg"]
    assert (main(command), main([*command, "--plugin", "mine.py"])) == (2, 0)
    assert json.loads(capsys.readouterr().out)["retrieved"]["1"] == [[[32, 96]]] * 2
    assert "<svg" in Path("seen.svg").read_text()


def test_files_go_whole_through_attention_with_sources(model_dir, monkeypatch, capsys):
    Path("a.txt").write_text("Ben keeps goats.\n" * 9 + "Quixote juggles kumquats.\n")
    Path("b.txt").write_text("Ada keeps bees.\n" * 50)
    flags, question = ["--model", model_dir, "--method", "attention", "--max-new-tokens", "2"], "Who juggles kumquats?"
    flags += ["model.memory=index", "model.budget=544"]
    assert main(["ask", "a.txt", "b.txt", question, "--json", *flags]) == 0
    sources = json.loads(capsys.readouterr().out)["sources"]
    assert all(Path(each["file"]).read_text()[each["start"] : each["end"]] == each["text"] for each in sources)
    assert [each["file"] for each in sources if "kumquats" in each["text"]] == ["a.txt"]
    lines = ["/save chat", "/reset", "/load chat", question, "/sources"]
    monkeypatch.setattr("sys.stdin", type("Pipe", (), dict(isatty=bool, buffer=list(map(str.encode, lines)))))
    assert main(["chat", "--file", "a.txt", "--file", "b.txt", *flags]) == 0
    assert "  a.txt:" in capsys.readouterr().out


def test_the_harness_gets_answers_alone_and_keeps_what_is_finished(monkeypatch):
    from types import SimpleNamespace

    from families import ANSWER, FAMILIES

    from inf_llm.generation.row import Row
    from inf_llm.harness import HarnessModel

    def requests(*arguments):
        return [SimpleNamespace(args=each) for each in arguments]

    tokenizer, kept = FAMILIES["Qwen 3.5"].tokenizer(), []
    lm = HarnessModel(make_model(vocab_size=len(tokenizer)), tokenizer)
    lm.set_cache_hook(SimpleNamespace(add_partial=lambda *entry: kept.append(entry)))
    spaced, moved = lm.loglikelihood(requests(("So: ", "yes"), ("So:", " yes")))
    assert spaced == moved
    greedy = {"until": ["!"], "max_gen_toks": 5}
    sampled = greedy | {"do_sample": True, "temperature": 2.0, "top_k": 1, "num_beams": 1}
    assert len(set(lm.generate_until(requests(("a", greedy), ("a", sampled))))) == 1

    script = [*tokenizer.encode(FAMILIES["Qwen 3.5"].answer), tokenizer.eos_token_id]
    monkeypatch.setattr(Row, "pick", lambda row: torch.tensor(script[len(row.reply)]))
    asked = lm.apply_chat_template([{"role": "user", "content": "When?"}]), {"until": ["."]}
    with pytest.raises(ValueError, match="beam"):
        lm.generate_until(requests(asked, ("a", {"num_beams": 2})))
    assert (len(kept), kept[-1]) == (5, ("generate_until", asked, ANSWER[:-1]))


def test_lm_evaluation_harness_scores_as_the_searcher_does(serve, model_dir):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    from inf_llm.harness import HarnessModel

    api, tokenizer = serve(), make_tokenizer()
    records = [
        {"text": f"{i} is a long story. " * size + "So?", "options": ["yes", "not at all"]}
        for i, size in enumerate((16, 5, 1))
    ]
    write("records.jsonl", records)
    task = dict(
        task="own",
        dataset_path="json",
        dataset_kwargs=dict(data_files="records.jsonl", cache_dir="cache"),
        test_split="train",
    )
    task |= dict(output_type="multiple_choice", doc_to_text="text", doc_to_choice="options", doc_to_target=0)

    def harness_scores(lm):
        results = lm_eval.simple_evaluate(
            lm, tasks=[dict(task)], task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
        )
        return [score for sample in results["samples"]["own"] for score, _ in sample["filtered_resps"]]

    searcher, pairs = (
        GreedySearch(api.model, tokenizer),
        [(x["text"], f" {each}") for x in records for each in x["options"]],
    )
    as_prompts, whole = (
        list(map(sum, searcher.score(pairs))),
        searcher.score(input_ids=[tokenizer.encode(a + b) for a, b in pairs]),
    )
    causal = [sum(row[-len(pair[1]) :]) for row, pair in zip(whole, pairs, strict=True)]
    for size in (1, 4):
        options, url = dict(batch_size=size, max_length=50_000), f"http://127.0.0.1:{api.port}/v1/completions"
        assert harness_scores(HarnessModel(api.model, tokenizer, size)) == pytest.approx(as_prompts, abs=1e-3)
        assert harness_scores(HFLM(api.model, tokenizer=tokenizer, **options)) == pytest.approx(causal, abs=1e-3)
        assert harness_scores(LocalCompletionsAPI(url, model=model_dir, **options)) == pytest.approx(causal, abs=1e-3)
    request = type("Instance", (), dict(args=("Once", {"until": ["a"], "max_gen_toks": 9})))
    assert (
        HarnessModel(api.model, tokenizer, 2).generate_until([request] * 3)
        == searcher.generate("Once", max_new_tokens=9, stop="a") * 3
    )
