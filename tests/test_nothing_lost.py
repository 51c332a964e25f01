"""Whatever is written into a document by its usual library comes out again, or is named as unread."""

import datetime
import gzip
import html
import io
import random
import re
from email.message import EmailMessage

import docx
import office
import openpyxl
import pptx
import pypdf
import pytest
import xlsxwriter
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st
from odf import draw, opendocument, style, table, text
from office import archive, saved
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from inf_llm.apps.readers.allowance import Allowance
from inf_llm.apps.readers.kinds import extract
from inf_llm.cli.chat_loop import _as_a_path
from inf_llm.search.tables import Headers


def read(name, data):
    return extract(name, data.encode() if isinstance(data, str) else data, Allowance())


def in_word(lines):
    document = docx.Document()
    document.add_heading(lines[0])
    document.add_paragraph(lines[1], "List Number")
    document.add_table(1, 1).cell(0, 0).text = lines[2]
    paragraph = document.add_paragraph()
    for number, letter in enumerate(lines[3]):
        paragraph.add_run(letter).italic = bool(number % 2)
    document.sections[0].footer.paragraphs[0].text = lines[4]
    return saved(document)


def in_powerpoint(lines):
    deck = pptx.Presentation()
    first, second = (deck.slides.add_slide(deck.slide_layouts[1]) for _ in range(2))
    first.shapes.title.text, first.placeholders[1].text = lines[:2]
    second.shapes.add_table(1, 1, 0, 0, 99, 99).table.cell(0, 0).text = lines[2]
    second.shapes.add_textbox(0, 0, 99, 99).text_frame.text = lines[3]
    second.notes_slide.notes_text_frame.text = lines[4]
    return saved(deck)


def in_excel(lines):
    with xlsxwriter.Workbook(data := io.BytesIO(), {"strings_to_formulas": False}) as book:
        first, second = book.add_worksheet(), book.add_worksheet()
        first.merge_range("A1:H1", lines[0])
        first.write_row("A2", lines[1:3])
        first.set_row(1, options={"hidden": True})
        second.write("C9", lines[3])
        second.insert_textbox("A1", lines[4])
    return data.getvalue()


def in_older_excel(lines):
    book = xlwt.Workbook()
    sheet = book.add_sheet("One")
    for number, line in enumerate(lines):
        sheet.write(number, number % 2, line)
    sheet.row(1).hidden = True
    return saved(book)


def in_open_text(lines):
    document = opendocument.OpenDocumentText()
    for line in lines:
        document.text.addElement(text.P(text=line))
    return saved(document)


def in_open_slides(lines):
    document = opendocument.OpenDocumentPresentation()
    for line in lines:
        document.presentation.addElement(page := draw.Page(masterpagename="Standard"))
        page.addElement(frame := draw.Frame())
        frame.addElement(box := draw.TextBox())
        box.addElement(text.P(text=line))
    return saved(document)


def in_open_sheets(lines):
    document = opendocument.OpenDocumentSpreadsheet()
    document.spreadsheet.addElement(sheet := table.Table(name="One"))
    for line in lines:
        sheet.addElement(row := table.TableRow(visibility="filter"))
        row.addElement(cell := table.TableCell(numbercolumnsspanned=3))
        cell.addElement(text.P(text=line))
    return saved(document)


def as_a_page(lines):
    first, *rest = map(html.escape, lines)
    return f"<body><table><tr><td>{first}</td></tr></table>{''.join(f'<p>{line}</p>' for line in rest)}</body>"


def as_a_saved_page(lines):
    message = EmailMessage()
    message.add_related(as_a_page(lines), "html", cte="quoted-printable")
    return message.as_bytes()


WRITERS = {
    "a.docx": in_word,
    "a.pptx": in_powerpoint,
    "a.xlsx": in_excel,
    "a.xls": in_older_excel,
    "a.odt": in_open_text,
    "a.odp": in_open_slides,
    "a.ods": in_open_sheets,
    "a.epub": lambda lines: office.book(as_a_page(lines)),
    "a.html": as_a_page,
    "a.mhtml": as_a_saved_page,
    "page.doc": as_a_page,
    "page.xls": as_a_page,
    "newer.doc": in_word,
}
PIECES = st.sampled_from([*"0123456789*_-+.,^~`|\\[]<>#$%&()/:−×½²Ж字", "**", "12", "ab", " x "])
LINE = st.lists(PIECES, min_size=1, max_size=8).map(lambda pieces: f"7{''.join(pieces)}5".replace("  ", " "))


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(lines=st.lists(LINE, min_size=5, max_size=5))
def test_text_comes_out_as_it_went_in(name, lines):
    found = read(name, WRITERS[name](lines)).text
    for line in lines:
        assert line in found or line.replace("|", "\\|") in found  # Only a table's own bars stand bare in it.


def cells(*values):
    book = openpyxl.Workbook()
    for row, (value, number_format) in enumerate(values, 1):
        book.active.cell(row, 1, value).number_format = number_format
    return saved(book)


FORMATS = ["General", "0", "0.00", "#,##0", "0.0%", "0.00E+00", "# ?/?", '#,##0.00 "kg"', "0.0,,", "#,##0;(#,##0)"]


def test_a_number_keeps_its_value_in_any_format():
    rng = random.Random(0)
    values = [(round(rng.uniform(-1, 1) * 10 ** rng.randint(-2, 9), rng.randint(0, 5)), each) for each in FORMATS * 9]
    _, first, _, *rest = read("a.xlsx", cells(*values)).text.split("\n")
    for (value, _), line in zip(values, [first, *rest], strict=True):
        number = re.findall(r"-?[\d,.]+(?:e-?\d+)?%?", line)[-1].replace(",", "")
        assert float(number.rstrip("%")) / (100 if number.endswith("%") else 1) == pytest.approx(value, 1e-12)


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (2 / 3, "0.00", "0.67 (0.666666666666667)"),
        (501, "00000", "00501"),
        (-12.5, "[$€-407] #,##0.00", "-€ 12.50"),
        (datetime.timedelta(hours=30), "[h]:mm", "30:00:00"),
        (True, "General", "TRUE"),
    ],
)
def test_a_number_is_shown_as_its_sheet_shows_it(value, number_format, expected):
    assert f"| {expected} |" in read("a.xlsx", cells((value, number_format))).text


@pytest.mark.parametrize("built_in", [14, 31, 55, 57, 58])
def test_a_date_in_a_built_in_format(built_in):
    with xlsxwriter.Workbook(data := io.BytesIO()) as book:
        book.add_worksheet().write("A1", 45356, book.add_format({"num_format": built_in}))
    assert "2024-03-05" in read("a.xlsx", data.getvalue()).text


def test_a_formula_with_no_result_is_shown_and_named():
    found = read("a.xlsx", cells((4, "General"), ("=A1*3", "General")))
    assert ("| =A1*3 |" in found.text, found.gaps) == (True, ["1 formula's missing result"])


def raised_in_word():
    document = docx.Document()
    paragraph = document.add_paragraph("10")
    for letter in "-3":
        paragraph.add_run(letter).font.superscript = True
    return saved(document)


def raised_in_powerpoint():
    deck = pptx.Presentation()
    paragraph = deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text_frame.paragraphs[0]
    paragraph.text = "10"
    run = paragraph.add_run()
    run.text = "-3"
    run.font._element.set("baseline", "30000")
    return saved(deck)


def raised_in_excel():
    with xlsxwriter.Workbook(data := io.BytesIO()) as book:
        book.add_worksheet().write_rich_string("A1", "10", book.add_format({"font_script": 1}), "-3")
    return data.getvalue()


def raised_in_open_text():
    document = opendocument.OpenDocumentText()
    document.automaticstyles.addElement(raised := style.Style(name="T1", family="text"))
    raised.addElement(style.TextProperties(textposition="super 58%"))
    document.text.addElement(paragraph := text.P(text="10"))
    paragraph.addElement(text.Span(stylename=raised, text="-3"))
    return saved(document)


def raised_in_a_pdf():
    writer, content = pypdf.PdfWriter(), StreamObject()
    page = writer.add_blank_page(200, 200)
    font = DictionaryObject(
        {NameObject("/Subtype"): NameObject("/Type1"), NameObject("/BaseFont"): NameObject("/Times")}
    )
    page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): DictionaryObject({NameObject("/F"): font})})
    content.set_data(b"BT /F 12 Tf 9 9 Td (10) Tj /F 8 Tf 4 Ts (-3) Tj ET")
    page.replace_contents(content)
    writer.write(data := io.BytesIO())
    return data.getvalue()


RAISED = {
    "a.docx": raised_in_word,
    "a.pptx": raised_in_powerpoint,
    "a.xlsx": raised_in_excel,
    "a.odt": raised_in_open_text,
    "a.pdf": raised_in_a_pdf,
    "a.rtf": lambda: r"{\rtf1 10{\super\fs16 -3}}",
}


@pytest.mark.parametrize("name", RAISED)
def test_a_power_does_not_join_its_number(name):
    assert "10^-3" in read(name, RAISED[name]()).text


@pytest.mark.parametrize("name", ["notes.txt", "notes.md", "NOTES"])
def test_text_that_starts_like_a_mailbox_is_text(name):
    notes = "From Monday's meeting\nDecision: a new roof.\n\nThat was all."
    assert read(name, notes).text == notes


@pytest.mark.parametrize("name", ["a.mbox", "Inbox"])
@pytest.mark.parametrize("subject", ["=?utf-8?b?Q?=", "=?utf-8?q?=E9?="])
def test_a_damaged_subject_is_one_gap(name, subject):
    letters = (f"From a@example.org Mon May  5 2031\nSubject: {each}\n\nBees.\n\n" for each in (subject, "Hives"))
    found = read(name, "".join(letters))
    assert (found.text.count("Bees."), found.gaps) == (2, ["a header that is damaged, in message 1"])


def test_a_title_that_is_padded_with_commas_is_no_header():
    rows = "Yearly report,,\n,,\nname,owes,paid\n" + "Ada,3,4\n" * 9
    header = Headers(rows).of(range(len(rows) - 4, len(rows)), range(len(rows)))
    assert rows[header.start : header.stop] == "name,owes,paid\n"


def test_millions_of_nodes_are_refused_before_any_is_built():
    with pytest.raises(ValueError, match="elements and attributes"):
        read("a.docx", archive({"word/document.xml": "<a>" + "<p/>" * 3_000_000 + "</a>"}))


def test_a_limit_holds_for_all_attachments_together():
    message = EmailMessage()
    for number in range(3):
        message.add_attachment(gzip.compress(b"a" * 400), "application", "gzip", filename=f"{number}.txt.gz")
    found = extract("a.eml", message.as_bytes(), Allowance(bytes_left=1000))
    assert (found.text.count("a" * 400), found.gaps) == (2, ["the attachment 2.txt.gz"])


def test_a_repeated_cell_counts_each_time():
    document = opendocument.OpenDocumentSpreadsheet()
    document.spreadsheet.addElement(sheet := table.Table(name="One"))
    sheet.addElement(row := table.TableRow(numberrowsrepeated=10**6))
    row.addElement(table.TableCell(numbercolumnsrepeated=10**4, valuetype="float", value=1))
    with pytest.raises(ValueError, match="passes the limit"):
        read("a.ods", saved(document))


def test_a_sheet_may_have_more_nodes_than_are_held_at_once(monkeypatch):
    monkeypatch.setattr("inf_llm.apps.readers.package.MAX_NODES", 2000)
    assert read("a.xlsx", cells(*[(number, "General") for number in range(3000)])).text.endswith("| 2999 |")


@pytest.mark.parametrize("typed", ["Roof\\ notes\\ \\(old\\).txt ", "'Roof notes (old).txt'", "Roof notes (old).txt"])
def test_a_dragged_file_is_named_as_a_shell_would_read_it(typed):
    assert _as_a_path(typed) == "Roof notes (old).txt"
