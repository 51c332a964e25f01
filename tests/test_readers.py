"""The files that people bring."""

import io
import json
import os
import subprocess
import sys
import zipfile

import pypdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pypdf.generic import DictionaryObject, NameObject, StreamObject, TextStringObject

from inf_llm.cli import main
from inf_llm.run_config import load_run_config
from inf_llm.storage import text_files
from inf_llm.storage.files import write_text
from inf_llm.storage.json_files import parse_records
from inf_llm.storage.text_files import read_files

PAGE = (
    '<html><style>p {color: red}</style><script>let a;</script><p>Zoë &amp; <b>Ada</b></p><img src="data:AAAA"><p>Bees.'
)
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def archive(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        for name, text in members.items():
            file.writestr(name, text)
    return data.getvalue()


def protected_pdf():
    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, content = pypdf.PdfWriter(), StreamObject()
    page, font = writer.add_blank_page(200, 200), names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    content.set_data(b"BT /F 9 Tf (Bees.) Tj ET")
    page[NameObject("/Resources")] = names(Font=names(F=font))
    page.replace_contents(content)
    writer.encrypt("", "owner", algorithm="AES-256")
    writer.write(data := io.BytesIO())
    return data.getvalue()


DOCX = {
    "word/document.xml": f'<w:document xmlns:w="{WORD}"><w:body><w:p><w:r><w:t>Zoë &amp; Ada</w:t></w:r></w:p>'
    "<w:tbl><w:tr><w:tc><w:p><w:r><w:t>Bees.</w:t></w:r></w:p></w:tc></w:tr></w:tbl></w:body></w:document>"
}
EPUB = {
    "META-INF/container.xml": '<container xmlns="c"><rootfile full-path="book/a.opf"/></container>',
    "book/a.opf": '<package xmlns="p"><item id="2" href="a.html"/><item id="1" href="z%20z.html"/>'
    '<itemref idref="1"/><itemref idref="2"/></package>',
    "book/a.html": "<p>Bees.</p>",
    "book/z z.html": '<?xml version="1.0" encoding="utf-8"?><html><body><p>Zoë &amp; Ada</p></body></html>',
}


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.HTML", PAGE.encode("utf-16"), "Zoë & Ada\n\nBees."),
        ("a.docx", archive(DOCX), "Zoë & Ada\n\n| Bees. |\n| --- |"),
        ("a.epub", archive(EPUB), "Zoë & Ada\n\nBees."),
        ("a.pdf", protected_pdf(), "Bees."),
    ],
    ids=["html", "docx", "epub", "pdf"],
)
def test_a_file_is_read_as_its_words_or_refused_by_name(tmp_path, name, data, text):
    (tmp_path / name).write_bytes(data)
    assert read_files([str(tmp_path)], None)[0].text == text
    (tmp_path / name).write_bytes(data[:31])
    with pytest.raises(ValueError, match=name):
        read_files([str(tmp_path / name)], None)


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_files([str(tmp_path / name)], None)[0].text


def docx(body):
    math = "http://schemas.openxmlformats.org/officeDocument/2006/math"
    return archive(
        {"word/document.xml": f'<w:document xmlns:w="{WORD}" xmlns:m="{math}"><w:body>{body}</w:body></w:document>'}
    )


def word_table(*rows):
    cell = "<w:tc><w:p><w:r><w:t>{}</w:t></w:r></w:p></w:tc>".format
    return "<w:tbl>" + "".join(f"<w:tr>{''.join(map(cell, row))}</w:tr>" for row in rows) + "</w:tbl>"


NOTEBOOK = {
    "cells": [
        {"cell_type": "markdown", "source": ["# Bees\n", "They swarm."]},
        {
            "source": "hives = 3",
            "outputs": [{"text": ["3\n"]}, {"data": {"image/png": "QUJD", "text/plain": ["<Figure>"]}}],
        },
    ]
}
MAIL = (
    "From: ada@example.org\nSubject: =?utf-8?q?Zo=C3=AB?=\nContent-Type: text/plain; charset=utf-8\n"
    "Content-Transfer-Encoding: base64\n\nQmVlcyBzd2FybS4=\n"
)
KEPT = {
    "number.html": ("<p>1<b>2</b>50 and 10<sup>3</sup>", "1250 and 10^3^"),
    "code.html": ("<pre>if a:\n    b()</pre>", "```\nif a:\n    b()\n```"),
    "table.html": (
        "<table><tr><th>name<th>owes<th>paid<tr><td>Ada<td><td>40</table>",
        "| name | owes | paid |\n| --- | --- | --- |\n| Ada |  | 40 |",
    ),
    "deep.html": ("<div>" * 300 + "deep" + "</div>" * 300 + "<p>after", "deep\n\nafter"),
    "picture.html": (f'<p>a</p><img src="data:image/png;base64,{"A" * 2**23}"><p>after', "a\n\nafter"),
    "declared.html": ('<meta charset="ISO-8859-2"><p>Ťž ś'.encode("iso-8859-2"), "Ťž ś"),
    "number.docx": (docx("<w:p><w:r><w:t>1</w:t></w:r><w:r><w:rPr><w:b/></w:rPr><w:t>250</w:t></w:r></w:p>"), "1250"),
    "table.docx": (
        docx(word_table(("name", "owes", "paid"), ("Ada", "", "40"))),
        "| name | owes | paid |\n| --- | --- | --- |\n| Ada |  | 40 |",
    ),
    "bees.ipynb": (json.dumps(NOTEBOOK), "# Bees\nThey swarm.\n\nhives = 3\n\n3\n\n<Figure>"),
    "bees.eml": (MAIL, "From: ada@example.org\nSubject: Zoë\n\nBees swarm."),
    "bees.rtf": (r"{\rtf1\ansi{\fonttbl{\f0 Arial;}}Zo\'eb {\b swarms} \u-10179?\u-9187?}", "Zoë swarms 🐝"),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_document_keeps_its_words_tables_and_code(tmp_path, caplog, name):
    data, text = KEPT[name]
    assert read(tmp_path, name, data) == text
    assert "left out" not in caplog.text


def test_what_cannot_be_read_is_named(tmp_path, caplog):
    equation = "<w:p><w:r><w:t>So</w:t></w:r><m:oMath><m:r><m:t>x=1</m:t></m:r></m:oMath></w:p>"
    assert read(tmp_path, "a.docx", docx(equation)) == "So"
    assert "a.docx: left out its equations" in caplog.text
    assert read(tmp_path, "a.html", "<p>Top</p>" + "<div>" * 3000 + "deep") == "Top"
    assert "a.html: " in caplog.text
    with pytest.raises(ValueError, match=r"\.xlsx files cannot be read; export it as CSV"):
        read(tmp_path, "a.xlsx", archive(DOCX))


def test_a_pdf_gives_its_forms_values_and_names_its_scanned_pages(tmp_path, caplog):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(protected_pdf()))
    field = {"/Subtype": NameObject("/Widget"), "/T": TextStringObject("keeper"), "/V": TextStringObject("Ada")}
    writer.add_annotation(0, DictionaryObject({NameObject(key): value for key, value in field.items()}))
    (drawing := StreamObject()).set_data(b"0 0 99 99 re f")
    writer.add_blank_page()
    writer.add_blank_page().replace_contents(drawing)
    writer.write(data := io.BytesIO())
    assert read(tmp_path, "a.pdf", data.getvalue()) == "Bees.\nkeeper: Ada\n\f\n\f"
    assert caplog.text.endswith("may need OCR: 3\n")


def test_a_repository_is_read_without_what_it_ignores(tmp_path):
    texts = {".git/HEAD": "", ".gitignore": "*.log\nbuild/\n/top\n", "src/.gitignore": "!keep.log\n"}
    for name in (*texts, "top", "a.log", "build/a", "src/top", "src/keep.log", "src/b.log", "src/build/b"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(texts.get(name, "text"))
    for folder, names in (("", ["keep.log", "top"]), ("src", ["keep.log", "top"]), ("build", ["a"])):
        assert [file.path.name for file in read_files([str(tmp_path / folder)], None)] == names


def test_too_much_is_refused_at_once_under_a_cap_on_memory(tmp_path):
    for i in range(20):
        (tmp_path / f"{i}.txt").write_text("word " * 1000)
        os.truncate(tmp_path / f"{i}.txt", 50 * 2**20)
    code = "import resource as r, sys; r.setrlimit(r.RLIMIT_AS, [6 * 10**8] * 2); from inf_llm.cli import main; main()"
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        for words in ([tmp_path, "Who?"], ["-", "Who?"], ["/dev/stdin", "Who?"], ["-", "Who? " * 1000]):
            result = subprocess.run(
                [sys.executable, "-c", code, "ask", *words], stdin=endless.stdout, capture_output=True
            )
            assert b"limit" in result.stderr
        endless.kill()


def test_the_limit_covers_all_files_together(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_TEXT_CHARS", 9)
    for name in "ab":
        (tmp_path / name).write_text("12345")
    with pytest.raises(ValueError, match="limit of 9 characters"):
        read_files([str(tmp_path / name) for name in "ab"], None)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["ntoes2.txt", "Who?"], "ntoes2.txt does not exist"), (["Who?", "--model", "model.gguf"], "safetensors weights")],
)
def test_mistakes_on_the_command_line(capsys, words, message):
    assert main(["ask", __file__, *words]) == 2
    assert message in capsys.readouterr().err


def test_a_save_clears_what_a_killed_one_left(tmp_path):
    code = "import os, sys; from inf_llm.storage.files import replacing\n"
    code += "with replacing(sys.argv[1]) as path: path.touch(); os._exit(9)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "file"])
    (tmp_path / ".file.0123abcd.tmp").touch()
    assert len(list(tmp_path.iterdir())) == 2
    write_text(tmp_path / "file", "whole")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


OBJECTS = st.lists(
    st.dictionaries(st.text(max_size=3), st.text() | st.integers() | st.lists(st.none()), max_size=2), min_size=1
)


@given(records=OBJECTS, indent=st.sampled_from([None, 1]), end=st.sampled_from(["\n", "\r\n", "\n\n"]), junk=st.text())
def test_records_come_back_whole_whatever_follows(records, indent, end, junk):
    for text in (end.join(json.dumps(each, indent=indent) for each in records), json.dumps(records, indent=indent)):
        assert [record.fields for record in parse_records(text, "file")] == records
    text = "".join(json.dumps(each) + end for each in records) + junk
    assert [record.fields for record in parse_records(text, "file")][: len(records)] == records


WORDS = (
    "model : { } [ ] , topk path type budget lookup max_len chat_template_kwargs 4 -1 .inf null true ${x} *a".split()
)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(WORDS), max_size=6))
def test_any_config_is_read_or_refused(tmp_path, words):
    for text in (" ".join(words), "model: {" + ": ".join(words[:2]) + "}", "model: {" + ": [".join(words[:2]) + "]}"):
        (tmp_path / "config.yaml").write_text(text)
        try:
            assert load_run_config(str(tmp_path / "config.yaml")).chunk_size == 1024
        except ValueError as error:
            assert str(error)
