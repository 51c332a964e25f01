"""Office files as the usual libraries write them."""

import datetime
import io
import zipfile

import docx
import openpyxl
import pptx
from docx.enum.text import WD_BREAK
from docx.oxml import parse_xml
from odf import draw, office, opendocument, style, table, text
from openpyxl.comments import Comment
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def saved(document):
    document.save(data := io.BytesIO())
    return data.getvalue()


def archive(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return data.getvalue()


def picture():
    Image.new("RGB", (40, 40)).save(data := io.BytesIO(), "PNG")
    data.seek(0)
    return data


def contract():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft seven"
    document.sections[0].footer.paragraphs[0].text = "Mill Lane office"
    for clause in ("Rent is due.", "Pets are allowed.", "Notice is a month."):
        paragraph = document.add_paragraph(clause, "List Number")
        document.add_paragraph("As agreed.")
    document.add_comment(paragraph.runs, "Make it two.", "Reviewer")
    run = document.add_paragraph().add_run("before")
    run.add_break(WD_BREAK.PAGE)
    run.add_text("after")
    paragraph = document.add_paragraph("1")
    paragraph.add_run("250").bold = True
    paragraph.add_run(" for file_name * 2 [net]")
    paragraph.add_run(" or 900").font.strike = True
    for is_ticked, label in ((1, "Parking"), (0, "Garden")):
        paragraph = document.add_paragraph()
        box = f'<w:ffData><w:checkBox><w:default w:val="0"/><w:checked w:val="{is_ticked}"/></w:checkBox></w:ffData>'
        for inner in (
            f'<w:fldChar w:fldCharType="begin">{box}</w:fldChar>',
            "<w:instrText> FORMCHECKBOX </w:instrText>",
            '<w:fldChar w:fldCharType="end"/>',
        ):
            paragraph._p.append(parse_xml(f"<w:r {WORD}>{inner}</w:r>"))
        paragraph.add_run(f" {label}")
    for row, cells in zip(document.add_table(2, 3).rows, (("name", "owes", "paid"), ("Ada", "", "40")), strict=True):
        for cell, words in zip(row.cells, cells, strict=True):
            cell.text = words
    document.add_picture(picture())
    return saved(document)


def slides():
    deck = pptx.Presentation()
    first, _, third = (deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (1, 6, 6))
    first.shapes.title.text = "Hives"
    first.placeholders[1].text = "Three on the roof"
    first.notes_slide.notes_text_frame.text = "Mention the ladder."
    third.shapes.add_group_shape().shapes.add_textbox(0, 0, 99, 99).text_frame.text = "Honey sells for 9 crowns."
    chart = CategoryChartData()
    chart.categories = ["June", "July"]
    chart.add_series("Jars", (12, 31))
    third.shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, 0, 999, 9999, 9999, chart)
    third.shapes.add_picture(picture(), 0, 0)
    return saved(deck)


def workbook():
    book = openpyxl.Workbook()
    book.active.title = "Empty"
    sheet = book.create_sheet("Stock")
    rows = {
        3: ("item", "due", "share", "price"),
        4: ("lantern", datetime.date(2031, 5, 6), 0.25, 1234.5),
        7: ("rope\nand tar",),
    }
    for number, row in rows.items():
        for column, value in enumerate(row, 2):
            sheet.cell(number, column, value)
    sheet["D4"].number_format = "0%"
    sheet["E4"].number_format = '"$"#,##0.00'
    sheet["B4"].comment = Comment("Order more.", "Buyer")
    book.create_sheet("Staff").append(["Ines"])
    return saved(book)


def open_text():
    document = opendocument.OpenDocumentText()
    layout = style.PageLayout(name="A4")
    document.automaticstyles.addElement(layout)
    master = style.MasterPage(name="Standard", pagelayoutname=layout)
    master.addElement(header := style.Header())
    header.addElement(text.P(text="Draft seven"))
    document.masterstyles.addElement(master)
    document.text.addElement(paragraph := text.P(text="Rent is due."))
    paragraph.addElement(note := office.Annotation())
    note.addElement(text.P(text="Make it two."))
    return saved(document)


def open_slides():
    document = opendocument.OpenDocumentPresentation()
    for words in ("Hives", "", "Honey sells for 9 crowns."):
        document.presentation.addElement(page := draw.Page(masterpagename="Standard"))
        page.addElement(frame := draw.Frame())
        frame.addElement(box := draw.TextBox())
        box.addElement(text.P(text=words))
    return saved(document)


def open_workbook():
    document = opendocument.OpenDocumentSpreadsheet()
    document.spreadsheet.addElement(sheet := table.Table(name="Stock"))
    for repeats, cells in ((2, [""]), (1, ["item", "price"]), (1, ["lantern", "41"]), (2, [""]), (1, ["rope"])):
        sheet.addElement(row := table.TableRow(numberrowsrepeated=repeats))
        for words in cells:
            row.addElement(cell := table.TableCell())
            cell.addElement(text.P(text=words))
    return saved(document)


def book(*pages):
    items = "".join(
        f'<item id="p{i}" href="p%20{i}.xhtml" media-type="application/xhtml+xml"/>' for i in range(len(pages))
    )
    order = "".join(f'<itemref idref="p{i}"/>' for i in range(len(pages)))
    return archive(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
            '<rootfile full-path="book/a.opf" media-type="application/oebps-package+xml"/></rootfiles></container>',
            "book/a.opf": f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest><spine>{order}</spine></package>',
            **{
                f"book/p {i}.xhtml": f'<?xml version="1.0"?><html xmlns="http://www.w3.org/1999/xhtml">{page}</html>'
                for i, page in reversed(list(enumerate(pages)))
            },
        }
    )
