"""The files that people bring."""

import base64
import gzip
import io
import json
import os
import subprocess
import sys
from email.message import EmailMessage

import office
import pypdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from office import archive
from pypdf.generic import ArrayObject, DictionaryObject, NameObject, NullObject, StreamObject, TextStringObject

from inf_llm.apps.documents.places import Files
from inf_llm.apps.readers import text_files
from inf_llm.apps.readers.text_files import read_files
from inf_llm.cli import main
from inf_llm.run_config import load_run_config
from inf_llm.search.selection import Source
from inf_llm.storage.files import write_text
from inf_llm.storage.json_files import parse_records

PAGE = (
    '<html><style>p {color: red}</style><script>let a;</script><p>Zoë &amp; <b>Ada</b></p><img src="data:AAAA"><p>Bees.'
)
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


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


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.HTML", PAGE.encode("utf-16"), "Zoë & Ada\n\nBees."),
        ("a.docx", archive(DOCX), "Zoë & Ada\n\n| Bees. |\n| --- |"),
        ("a.epub", office.book("<body><p>Zoë &amp; Ada</p></body>", "<body><p>Bees.</p></body>"), "Zoë & Ada\n\nBees."),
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
XML_PAGE = "<head><title/></head><body><p>Zoë</p><iframe/><p><![CDATA[a < b]]>, 10<sup>3</sup></p></body>"
ERROR = dict(output_type="error", ename="ZeroDivisionError", evalue="oops", traceback=["\x1b[31min <cell>\x1b[0m"])
SHOWN = [{"text/markdown": "**Bold**"}, {"text/html": "<p>A page</p>"}]
OUTPUTS = {
    "cells": [
        {
            "source": "1 / 0",
            "outputs": [ERROR, *({"data": each | {"text/plain": "<IPython.X object>"}} for each in SHOWN)],
        }
    ]
}


def labelled(text, encoding, label):
    word = base64.b64encode(text.encode(encoding)).decode()
    return f"Subject: Re: =?{label}?B?{word}?=\nContent-Type: text/plain; charset={label}\n\n".encode() + text.encode(
        encoding
    )


def mail_of_many_parts():
    message, earlier = EmailMessage(), EmailMessage()
    message["Subject"], earlier["Subject"] = "Hives", "Earlier"
    earlier.set_content("Forwarded.")
    message.set_content("Open this in another program.")
    message.add_alternative("<p>See the page.</p>", subtype="html")
    message.add_attachment(office.picture().read(), "image", "png", filename="hive.png")
    message.add_attachment("After the picture.", disposition="inline")
    message.add_attachment(protected_pdf(), "application", "pdf", filename="a.pdf")
    message.add_attachment(earlier)
    return message.as_bytes()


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
    "notes.rtf": (
        r"{\rtf1\ansi{\header Draft\par}Bees{\super\chftn}{\footnote In June.}{\*\annotation Sure?}\par}",
        "Draft\n\nBees[^1] (Comment) Sure?\n\n[^1]: In June.",
    ),
    "raised.docx": (
        docx(
            '<w:p><w:r><w:sym w:font="Wingdings" w:char="F0FE"/><w:t>10</w:t></w:r>'
            '<w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>3</w:t></w:r></w:p>'
        ),
        "☑10^3",
    ),
    "equation.docx": (
        docx("<w:p><w:r><w:t>So</w:t></w:r><m:oMath><m:r><m:t>x=1</m:t></m:r></m:oMath></w:p>"),
        "So$x=1$",
    ),
    "contract.docx": (
        office.contract(),
        "1. Rent is due.\n\nAs agreed.\n\n2. Pets are allowed.\n\nAs agreed.\n\n"
        "3. Notice is a month. [Comment: Make it two.]\n\nAs agreed.\n\nbefore\nafter\n\n"
        "1250 for file_name * 2 [net] ~~or 900~~\n\n☒ Parking\n\n☐ Garden\n\n"
        "| name | owes | paid |\n| --- | --- | --- |\n| Ada |  | 40 |\n\nMill Lane office\n\nDraft seven",
    ),
    "contract.odt": (office.open_text(), "Rent is due. [Comment: Make it two.]\n\nDraft seven"),
    "xml.epub": (office.book(XML_PAGE), "Zoë\n\na < b, 10^3"),
    "xml.xhtml": (f"<html>{XML_PAGE}</html>", "Zoë\n\na < b, 10^3^"),
    "outputs.ipynb": (json.dumps(OUTPUTS), "1 / 0\n\nin <cell>\nZeroDivisionError: oops\n\n**Bold**\n\nA page"),
    "escaped.json": (json.dumps({"имя": "🐝\n\\u0416"}), r'{"имя": "🐝\n\\u0416"}'),
    "app.log.1.gz": (gzip.compress("Zoë\n".encode()), "Zoë\n"),
    "page.html.gz": (gzip.compress(b"<p>Bees"), "Bees"),
    "bare.eml": ("Subject: Zoë\n\nCafé".encode(), "Subject: Zoë\n\nCafé"),
    "gbk.eml": (labelled("朱镕基", "gbk", "gb2312"), "Subject: Re: 朱镕基\n\n朱镕基"),
    "cp932.eml": (labelled("①髙橋", "cp932", "shift_jis"), "Subject: Re: ①髙橋\n\n①髙橋"),
    "parts.eml": (
        mail_of_many_parts(),
        "Subject: Hives\n\nSee the page.\n\nAfter the picture.\n\n[a.pdf]\nBees.\n\nSubject: Earlier\n\nForwarded.",
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_document_keeps_its_words_tables_and_code(tmp_path, name):
    data, text = KEPT[name]
    assert read(tmp_path, name, data) == text


MAILBOX = b"".join(
    b"From ada@example.org Mon May  5 2031\nSubject: %d\nContent-Transfer-Encoding: %s\n\n%s\n\n" % each
    for each in ((1, b"base64", b"QmVlcy4="), (2, b"8bit", b"caf\xe9"), (3, b"7bit", b">From here.\nFrom there."))
)
HONEY = {"Hives": {"slide": 1}, "Honey sells": {"slide": 3}}
STOCK = {"item": {"sheet": "Stock", "row": 3}, "lantern": {"row": 4}, "rope": {"sheet": "Stock", "row": 7}}


@pytest.mark.parametrize(
    ("name", "data", "places"),
    [
        ("a.pptx", office.slides(), HONEY | {"the ladder": {"slide": 1}, "| July | 31 |": {"slide": 3}}),
        ("a.odp", office.open_slides(), HONEY),
        (
            "a.xlsx",
            office.workbook(),
            STOCK
            | {
                "2031-05-06 | 25% | $1,234.50": {"row": 4},
                "Order more": {"row": 4},
                "Ines": {"sheet": "Staff", "row": 1},
            },
        ),
        ("a.ods", office.open_workbook(), STOCK),
        ("a.mbox", MAILBOX, {"Bees.": {"message": 1, "line": 3}, "From here.\nFrom there.": {"message": 3}}),
        ("Inbox", MAILBOX, {"Bees.": {"message": 1}}),
        ("a.ipynb", json.dumps(NOTEBOOK).encode(), {"hives": {"cell": 2, "line": 1}}),
    ],
    ids=range(7),
)
def test_words_are_placed_where_a_person_would_look(tmp_path, name, data, places):
    (tmp_path / name).write_bytes(data)
    files = Files.for_a_prompt(read_files([str(tmp_path / name)], None))
    for words, where in places.items():
        at = files.text.index(words)
        assert files.places([Source(at, at + len(words), 1)])[0].items() >= where.items(), words


@pytest.mark.parametrize(
    ("name", "data", "gap"),
    [
        ("a.html", b"<p>Top</p>" + b"<div>" * 3000 + b"deep", "a.html: "),
        ("a.docx", office.contract(), "a.docx: 1 picture"),
        ("a.eml", mail_of_many_parts(), "the attachment hive.png"),
        ("a.mbox", MAILBOX, "message 2: line 1 is not valid UTF-8"),
    ],
    ids=range(4),
)
def test_what_cannot_be_read_is_named(tmp_path, caplog, name, data, gap):
    assert read(tmp_path, name, data)
    assert caplog.text.count(gap) == 1


@pytest.mark.parametrize(
    "spoil", [lambda data: data[1:], lambda data: data[:-2], lambda data: data + b"\xe9\n"], ids=range(3)
)
def test_a_stray_byte_is_placed_and_costs_one_character_once_the_encoding_is_named(tmp_path, spoil):
    text = "Привет, мир\n" * 600
    with pytest.raises(ValueError, match=r"a\.log: line \d+ is not valid UTF-8; .* --encoding"):
        read(tmp_path, "a.log", spoil(text.encode()))
    (file,) = read_files([str(tmp_path)], "utf-8")
    assert (file.text.count("Привет, мир\n") >= 599, file.text.count("\ufffd")) == (True, 1)


def test_a_pdf_gives_what_was_typed_into_it_and_names_its_scanned_pages(tmp_path, caplog):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(protected_pdf()))
    for fields in (
        {"/Subtype": NameObject("/Widget"), "/T": TextStringObject("keeper"), "/V": TextStringObject("Ada")},
        {"/Subtype": NameObject("/FreeText"), "/Contents": TextStringObject("Paid in May")},
        {"/Subtype": NameObject("/Widget"), "/V": ArrayObject([NullObject()])},
    ):
        writer.add_annotation(0, DictionaryObject({NameObject(key): value for key, value in fields.items()}))
    writer.pages[0]["/Annots"].insert(0, NullObject())
    (drawing := StreamObject()).set_data(b"0 0 99 99 re f")
    writer.add_blank_page()
    writer.add_blank_page().replace_contents(drawing)
    writer.write(data := io.BytesIO())
    assert read(tmp_path, "a.pdf", data.getvalue()) == "Bees.\nkeeper: Ada\nPaid in May\n\f\n\f"
    assert caplog.text.endswith("a.pdf: page 3, which is a scan or is damaged\n")


def test_a_repository_is_read_without_what_it_ignores(tmp_path):
    texts = {".git/HEAD": "", ".gitignore": "bin\\\n!\n[z-a]\n*.log\nbuild/\n/top\n", "src/.gitignore": "!keep.log\n"}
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
