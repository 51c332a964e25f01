import json

import pytest

from inf_llm.run_config import ANSWERING_CONFIG, load_run_config, shipped_configs
from inf_llm.settings.fitting import fit
from inf_llm.storage.files import decode, locked, read_text, replacing
from inf_llm.storage.json_files import Journal, parse_records

WESTERN = "Zoë’s café costs €5 — “très” bon."
CHINESE = "这本书讲述了一位老人在海上捕鱼的故事，他坚持了很多天，最后终于回到了自己的村庄。"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [WESTERN + CHINESE, "A stray NUL\0 is text.", "\x1b[31mERROR\x1b[0m"], ids=range(3))
def test_unicode_needs_no_option(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize(("text", "encoding"), [(WESTERN, "cp1252"), (CHINESE, "gbk"), ("Привет", "cp1251")])
def test_any_other_encoding_is_named_and_never_guessed(text, encoding):
    data = f"ASCII\n{text}".encode(encoding)
    with pytest.raises(ValueError, match="line 2 is not valid UTF-8"):
        decode(data)
    assert decode(data, encoding) == f"ASCII\n{text}"


@pytest.mark.parametrize("data", [b"\x89PNG\0\0\0\0", "plain".encode("utf-16-le")])
def test_what_is_not_text(data):
    with pytest.raises(ValueError, match="not a text file"):
        decode(data)


def test_the_size_limit(tmp_path):
    (tmp_path / "big").write_text("12345")
    with pytest.raises(ValueError, match="limit is 4"):
        read_text(tmp_path / "big", limit=4)


RECORDS = [{"a": "x\u2028y"}, {"a": 2}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.mark.parametrize(
    "text",
    [
        *(end.join(LINES) for end in ("\n", "\r\n", "\r", "\n\n  \n")),
        *(json.dumps(RECORDS, indent=indent) for indent in (None, 2)),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
def test_ways_to_store_records(text):
    assert [record.fields for record in parse_records(text, "file")] == RECORDS


def test_a_bad_line_is_named():
    records = parse_records('{"a"\n\n{}\n[1]\n', "file")
    assert [(r.where, bool(r.problem)) for r in records] == [
        ("file, line 1", True),
        ("file, line 3", False),
        ("file, line 4", True),
    ]


def test_a_journal_survives_a_cut_anywhere(tmp_path):
    journal = Journal(tmp_path / "out.jsonl")
    whole = '{"a": "你"}\n{"a": "好"}\n'.encode()
    for cut in range(len(whole) + 1):
        journal.path.write_bytes(whole[:cut])
        journal.repair()
        for fields in [{"a": "你"}, {"a": "好"}][len(journal.read()) :]:
            journal.append(fields)
        assert journal.path.read_bytes() == whole


def test_a_failed_write_leaves_the_previous_file(tmp_path):
    (tmp_path / "file").write_text("before")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "file") as temporary:
        temporary.write_text("half")
        raise OSError("disk full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "before")]


def test_one_writer_at_a_time(tmp_path):
    with locked(tmp_path / "out"), pytest.raises(ValueError, match="another run"), locked(tmp_path / "out"):
        pass


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_fit_their_models(name):
    run = load_run_config(name)
    fitted = fit(run.settings, 8192 if name.startswith(("llama", "smollm2")) else 32768)
    assert fitted.n_local == run.settings.get("n_local", fitted.n_local)


def test_a_config_of_thunlp_infllm(tmp_path, caplog):
    path = tmp_path / "old.yaml"
    path.write_text(
        "model: {type: inf-llm, path: a/b, topk: 64, repr_topk: 4, max_cached_block: 32, fattn: false, base: 500000,\n"
        "  distance_scale: 1.0, faiss: true, perhead: false, score_decay: 0.1, async_global_stream: true}\n"
        "max_len: 2147483647\nchunk_size: 8192\nconv_type: llama-3-inst\ntruncation: suffix\n"
    )
    run = load_run_config(str(path), ["model.topk=8"], path="c/d")
    assert (run.path, run.settings["topk"], run.chunk_size) == ("c/d", 8, 8192)
    assert [message.split()[0] for message in caplog.messages] == [
        "conv_type",
        "async_global_stream",
        "faiss",
        "perhead",
        "score_decay",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {top_k: 4}", "did you mean 'topk'"),
        ("topk: 4", "belongs under"),
        ("model: [1", "not a valid config"),
        ("", "expected a mapping"),
        ("- 1", "expected a mapping"),
        ("7", "not a valid config"),
        ("model: !!timestamp x", "not a valid config"),
        ("model: {path: '${nowhere}'}", "not a valid config"),
        ("model: {dtype: fp64}", "dtype"),
        ("truncation: middle", "needs a max_len"),
    ],
)
def test_bad_configs(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_run_config(str(tmp_path / "bad.yaml"))


def test_the_default_model_is_exact_while_a_prompt_fits_its_window():
    assert fit(load_run_config(ANSWERING_CONFIG).settings, 65536).exact_up_to == 65536
