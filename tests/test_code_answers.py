"""Questions about code: a name leads to its definition, and the user always sees what is happening."""

import json
import time

import numpy as np
import pytest

from inf_llm import Document
from inf_llm.apps.documents.answers import Answer
from inf_llm.apps.documents.finding import quote
from inf_llm.apps.documents.library import skimmed
from inf_llm.apps.loading import models
from inf_llm.apps.readers.text_files import TextFile
from inf_llm.cli import ask, main
from inf_llm.display import progress
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.heads import calibration
from inf_llm.search.index import TextIndex
from inf_llm.search.meaning import by_meaning
from inf_llm.search.outline import outline_of, summary_of
from inf_llm.search.selection import Source
from inf_llm.sources.attribution import Support, Supported, _Words

# Each has a method `open` within `Gate`, which holds HERE, and then something else.
SOURCES = {
    "a.py": "class Gate(Base):\n    @slow\n    def open(\n        self,\n    ):\n        HERE\n\n# Note.\nAFTER = 1\n",
    "a.rb": "class Gate < Base\n  def open\n    HERE\n  end\nend\nAFTER = 1\n",
    "a.js": "export class Gate {\n  async open(a) {\n    if (a) {\n      HERE;\n    }\n  }\n}\nconst AFTER = 1;\n",
    "a.ts": "class Gate<T> {\n  private open = (a: T): void => {\n    HERE;\n  };\n}\nlet AFTER = 1;\n",
    "a.java": "public class Gate {\n  static List<A> open(int a,\n      int b) throws E {\n    HERE;\n  }\n}\nAFTER\n",
    "a.cs": "class Gate\n{\n    public void open()\n    {\n        HERE;\n    }\n}\nAFTER\n",
    "a.cpp": "class Gate {\npublic:\n  int *open() const {\n#ifdef A\n    HERE;\n#endif\n  }\n};\nint AFTER;\n",
    "a.rs": "impl<T> Latch for Gate<T> {\n    pub(crate) fn open(&self) {\n        HERE\n    }\n}\nlet AFTER = 1;\n",
    "a.kt": "data class Gate(val a: Int) {\r\n    fun open() {\r\n        HERE\r\n    }\r\n}\r\nval AFTER = 1\r\n",
}
GO = "// Open lets one in.\nfunc (g *Gate) Open(a int) (bool, error) {\n\tHERE\n}\n\nvar AFTER = 1\n"


@pytest.mark.parametrize("name", SOURCES)
def test_a_line_is_placed_in_its_class_and_function(tokenizer, name):
    text = SOURCES[name]
    finder, files = skimmed(tokenizer, [TextFile("notes.txt", None, text), TextFile(name, None, text)], None)
    in_prose, in_code = (Source(at, at + 4, 1) for at in (files.text.index("HERE"), files.text.rindex("HERE")))
    assert (finder.heading(in_prose), finder.heading(in_code)) == ("[notes.txt]\n", f"[{name}, in Gate.open]\n")
    assert files.places([in_code])[0]["within"] == "Gate.open"
    gate = outline_of(name, text)[0]
    assert text[gate.start : gate.stop].split() == text.partition("AFTER")[0].split()[: len(text[: gate.stop].split())]
    assert text.index("HERE") < gate.stop < text.index("AFTER")


def test_a_definition_has_its_comment_and_its_closing_brace():
    function, variable = outline_of("a.go", GO)
    assert (function.name, GO[function.start : function.stop], variable.name) == ("Open", GO.split("\n\n")[0], "AFTER")


@pytest.mark.parametrize(
    "question", ["Which exit code does UsageError have?", "What does errors.UsageError do?", "Explain `UsageError`."]
)
def test_a_name_leads_to_its_definition_whole(tokenizer, question):
    definition = 'class UsageError(Base):\n    """Bad input."""\n\n' + "    a = 1\n" * 30 + "    status = 2"
    files = [TextFile(f"{n}.py", None, "from .errors import UsageError  # exit code\n" * 9) for n in range(9)]
    files.append(TextFile("errors.py", None, f"{'B = 0' * 99}\n\n{definition}\n\nC = 3\n"))
    finder, _ = skimmed(tokenizer, files, None)
    assert definition in quote(finder.index.text, finder.find(question, 600).passages)


def test_only_the_places_that_stand_out_are_kept():
    index = TextIndex("a" * 3000, range(0, 3001, 10), [0, 3000])
    words = np.float32([0, 1, 0] * 100)

    def similarities(parts):
        return np.float32([15 in each for each in parts])

    assert 0 < (by_meaning(index, words, 0, similarities, {}) > 0).sum() < 9
    scores = by_meaning(index, words, 0, similarities, {range(2905, 2920): 1.0, range(2950, 2960): -1.0})
    assert (100 + np.flatnonzero(scores[100:] > 0)).tolist() == [290, 291]


@pytest.mark.parametrize(
    ("name", "text", "summary"),
    [
        (
            "a.py",
            'def to_HTML(\n    a: int,\n) -> str:\n    """Marks it\n    up.\n\n    More."""\n',
            "to html: Marks it up.",
        ),
        ("a.py", "@slow\r\nclass HTTPGate:\r\n    r'''Opens.'''\r\n", "http gate: Opens."),
        ("a.py", 'class Gate:\n    def open(self):\n        """Not the class\'s."""\n', "gate"),
        ("a.py", "#: Seconds to wait.\nMAX_WAIT = 3\n", "max wait: Seconds to wait."),
        ("a.java", "/**\n * Lets one in.\n */\n@Slow\nvoid letIn() {\n}\n", "let in: Lets one in."),
        ("a.go", GO, "open: Open lets one in."),
    ],
)
def test_a_definition_is_summed_up_by_its_name_and_its_own_words(name, text, summary):
    assert summary_of(outline_of(name, text)[0], text) == summary


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code").mkdir()
    decoys = "".join(f'def step_{n}(user):\n    """Read what is typed in the {n}th box."""\n\n\n' for n in range(60))
    wanted = 'def prompt(user):\n    """Ask for a password, and keep the input invisible."""\n\n\n'
    (tmp_path / "code/boxes.py").write_text(decoys.replace("def step_30(", wanted + "def step_30("))
    return tmp_path / "code"


def test_the_ranker_finds_what_is_put_in_other_words(real, ranker, code):
    text = (code / "boxes.py").read_text()
    question = "How do I hide typed secrets?"
    found = [
        Document.read(*real, text, skim=True, ranker=each).find(question, max_source_chars=500)
        for each in (None, ranker)
    ]
    assert ["invisible" in quote(text, passages) for (passages,) in found] == [False, True]


def test_a_definition_is_found_that_shares_no_word_with_the_question(real, ranker):
    decoys = "".join(f"def step_{n}(user):\n    return how_to_do(user.part_{n})\n\n\n" for n in range(900))
    wanted = 'def sleep_ms(count):\n    """Pause execution briefly."""\n'
    files = [TextFile("steps.py", None, decoys), TextFile("clock.py", None, wanted)]
    finder, _ = skimmed(real[1], files, ranker)

    def is_found(question):
        return "Pause" in quote(finder.index.text, finder.find(question, 1000).passages)

    assert is_found("How do I wait for a moment?")
    assert not is_found("How do I wait for a moment in steps.py?")


def test_the_best_lines_come_before_the_model_loads_and_no_head_is_calibrated(model_dir, code, capsys, monkeypatch):
    def load_model(*_):
        raise ValueError("the model was asked for")

    monkeypatch.setattr(calibration, "_cached", None)
    words = ["ask", str(code), "Which password?", "--model", model_dir, "--max-new-tokens", "1", "--json"]
    words += ["--max-source-chars", "300"]
    assert main(words) == 0
    assert any(place.get("within") for place in json.loads(capsys.readouterr().out)["passages"])
    monkeypatch.setattr(models, "load_model", load_model)
    assert main(words) == 2
    assert '(in prompt): """Ask for a password' in capsys.readouterr().err


@pytest.mark.parametrize("method", ["document", "attention"])
def test_each_of_several_answers_streams(model_dir, tmp_path, monkeypatch, says_yes, method):
    (tmp_path / "a.txt").write_text("Ada keeps bees.")
    said = []
    monkeypatch.setattr(ask, "say", lambda text="", end="\n": said.append((text, end)))
    words = [
        "ask",
        str(tmp_path / "a.txt"),
        "Who keeps bees?",
        "What does Ada keep?",
        "--model",
        model_dir,
        "--method",
        method,
    ]
    assert main([*words, "--max-new-tokens", "12"]) == 0
    second = said.index(("> What does Ada keep?", "\n"))
    assert min(sum(not end for _, end in part) for part in (said[:second], said[second:])) > 3


@pytest.mark.parametrize(("overrides", "longest"), [([], 256), (["chunk_size=128"], 128)])
def test_passages_are_read_in_small_passes(model_dir, code, monkeypatch, says_yes, overrides, longest):
    lengths = []
    forward = RunningBatch._forward

    def counted(batch, backlogs, work, *rest):
        lengths.extend(chunk.size for chunk in work.chunks)
        return forward(batch, backlogs, work, *rest)

    monkeypatch.setattr(RunningBatch, "_forward", counted)
    words = ["ask", str(code), "Which box?", *overrides, "--model", model_dir, "--max-new-tokens", "1"]
    assert main([*words, "--max-source-chars", "700"]) == 0
    assert max(lengths) == longest


def test_a_ranker_that_cannot_be_loaded(model_dir, code, capsys, monkeypatch, says_yes):
    words = ["ask", str(code), "Who?", "--model", model_dir, "--max-new-tokens", "1"]
    assert main([*words, "--ranker", str(code)]) == 2
    monkeypatch.setattr("inf_llm.cli.options.RANKER", str(code))
    assert (main(words), "by their words alone" in capsys.readouterr().err) == (0, True)


def test_a_wait_is_shown_only_once_it_is_long(capsys, monkeypatch):
    with progress.waiting("short"):
        pass
    monkeypatch.setattr(progress, "_PATIENCE", 0.15)
    shown = ""
    with progress.waiting("long"):
        for _ in range(3000):
            if shown := shown or capsys.readouterr().err:
                break
            time.sleep(0.01)
    assert ("long [00:0" in shown, "short" in shown) == (True, False)


def test_a_short_answer_cites_a_few_ranges():
    starts = [0, 12, 24, *range(200, 900, 100)]
    supported = [Supported(range(n, n + 1), [Support(0, at, at + 10, 1, ())]) for n, at in enumerate(starts)]
    best, *others = Answer("a" * 10, ()).supported_by(supported, [Source(1000, 2000, 1)]).citations
    assert ((best.start, best.end, best.sentences), len(others)) == ((1000, 1034, (0, 1, 2)), 3)


def test_little_words_cite_nothing():
    words = _Words(["with open(a) as file:", "# It's slow.", "return 41", "use the API"])
    assert words.overlap("It's 41, as in an API.").tolist() == [0, 0, 1, 1]
