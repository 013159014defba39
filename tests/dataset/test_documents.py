"""PDF, Word, HTML and workbooks, as people save them."""

import datetime
import io
import re
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import docx
import fpdf
import openpyxl
import pypdfium2
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image

import longspan
from examples.contracts import WRITERS, invent, write_folder
from longspan import Refused
from longspan.dataset.converters import guard
from longspan.dataset.formats.read import read_documents, read_text
from longspan.options.schema import SftOptions
from tests.dataset.helpers import decoded, trained

BLOCKS, _ = invent(1)
SAVED = Path(__file__).with_name("saved")  # LibreOffice saved these from `workbook(FORMATTED)` and `BLOCKS`
FORMATTED = [
    (0.15, "0%", "15%"),
    (3700, '"$"#,##0', "$3,700"),
    (4.5, "0.00", "4.50"),
    (7, "000", "007"),
    (90, "General", "90"),
    (datetime.date(2024, 3, 1), "yyyy-mm-dd", "2024-03-01"),
    ("Two\n\nlines | *here*", "General", "Two\n\nlines | *here*"),
]


def workbook(answers=FORMATTED):
    book = openpyxl.Workbook()
    book.active.append(["Question", "Answer"])
    for number, (value, form, _) in enumerate(answers, 2):
        book.active.append([f"Question {number}?", value])
        book.active.cell(number, 2).number_format = form
    return book


def as_bytes(book):
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def pdf_of(*pages, password=None, stamp=""):
    """Each page is a text, or None for a picture that fills the page. Every page also gets the `stamp`."""
    pdf = fpdf.FPDF()
    pdf.set_font("helvetica")
    for text in pages:
        pdf.add_page()
        pdf.multi_cell(0, text=text) if text else pdf.image(Image.new("L", (20, 28)), 0, 0, pdf.w, pdf.h)
        pdf.text(5, 290, stamp)
    if password:
        pdf.set_encryption("owner", password)
    return bytes(pdf.output())


def test_one_contract_reads_alike_in_every_format(tmp_path):
    texts = {}
    for suffix, write in WRITERS.items():
        write(BLOCKS, path := tmp_path / f"contract{suffix}")
        texts[suffix] = read_text(str(path), None).strip()
    assert "## 2. Fees" in texts[".md"] and "\n- " in texts[".md"] and "| Time | Hourly rate |" in texts[".md"]
    assert texts == dict.fromkeys(WRITERS, texts[".md"])
    (tmp_path / "contract.txt").write_text(re.sub(r"(?m)[#|]|^- |---", "", texts[".md"]), "utf-16")
    for path in (tmp_path / "contract.txt", *SAVED.glob("contract.*")):
        assert re.findall(r"[\w$]+", read_text(str(path), None)) == re.findall(r"[\w$]+", texts[".md"]), path


def test_words_automatic_clause_numbers_are_in_the_text(tmp_path):
    document = docx.Document()
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="decimal"/><w:lvlText w:val="{form}"/></w:lvl>'
        for level, form in enumerate(["Article %1", "%1.%2"])
    )
    numbering, space = document.part.numbering_part.element, nsdecls("w")
    numbering.insert(0, parse_xml(f'<w:abstractNum {space} w:abstractNumId="90">{levels}</w:abstractNum>'))
    numbering.append(parse_xml(f'<w:num {space} w:numId="90"><w:abstractNumId w:val="90"/></w:num>'))
    for level, text in [(0, "Rent"), (1, "Due."), (0, "Notice"), (1, "Written."), (1, "Signed.")]:
        number = parse_xml(f'<w:numPr {space}><w:ilvl w:val="{level}"/><w:numId w:val="90"/></w:numPr>')
        document.add_paragraph(text)._p.get_or_add_pPr().append(number)
        document.add_paragraph("A remark in between.")
    document.save(tmp_path / "a.docx")
    text = read_text(str(tmp_path / "a.docx"), None)
    assert "Article 2 Notice" in text and "2.2 Signed." in text


def test_a_web_page_gives_what_a_browser_shows(tmp_path):
    page = '<meta charset="iso-8859-1"><title>Tab</title><p>Café \x80 5<p hidden>No<img src="data:AAAA">'
    page += "<ol type=a start=2><li>One<li>Two</ol>" + "<div>" * 300 + "Deep"
    (tmp_path / "a.html").write_bytes(page.encode("latin-1"))
    assert read_text(str(tmp_path / "a.html"), None) == "Café € 5\n\n- b. One\n- c. Two\n\nDeep"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("10<sup>6</sup> on the 1<sup>st</sup>", "10^6 on the 1st"),
        ("<header>A</header><nav>B</nav><p style='display: none'>No", "A\n\nB"),
        ("In<select><option>30<option selected>60</select>days,<input value=Acme>", "In 60 days, Acme"),
        ("<ol><li value=7>A<li>B</ol>", "- 7. A\n- 8. B"),
        ("<table><tr><td rowspan=2>A<td>B|C<tr><td>D</table>", "| A | B\\|C |\n| --- | --- |\n|  | D |"),
    ],
)
def test_a_web_page_neither_joins_nor_moves_its_words(tmp_path, page, text):
    (tmp_path / "a.html").write_text(page)
    assert read_text(str(tmp_path / "a.html"), None) == text


def test_words_superscripts_symbols_and_hidden_text(tmp_path):
    line = (document := docx.Document()).add_paragraph("non")
    line.add_run()._r.append(parse_xml(f"<w:noBreakHyphen {nsdecls('w')}/>"))
    line.add_run("compete ")._r.append(parse_xml(f'<w:sym {nsdecls("w")} w:font="Symbol" w:char="F0A3"/>'))
    line.add_run("$500")
    line.add_run("1").font.superscript = line.add_run("Secret").font.hidden = True
    document.save(tmp_path / "a.docx")
    assert read_text(str(tmp_path / "a.docx"), None) == "non-compete ≤$500^1"


@pytest.mark.parametrize(("shown", "drawn"), [(0, 0), (90, 0), (180, 0), (0, 90), (0, 270), (90, 90)])
def test_a_turned_pdf_page_is_read_in_order_and_a_superscript_is_marked(tmp_path, shown, drawn):
    (pdf := fpdf.FPDF()).add_page()
    pdf.set_font("helvetica")
    with pdf.rotation(drawn, 100, 100):
        for number in range(4):
            pdf.text(60, 80 + 5 * number, f"This is line {number} of the page.")
    pdf.add_page()
    pdf.write_html("<p>It costs $500<sup>1</sup> in all.</p>")
    document = pypdfium2.PdfDocument(bytes(pdf.output()))
    document[0].set_rotation(shown)
    document.save(tmp_path / "a.pdf")
    assert re.findall(r"[\d^]+", read_text(str(tmp_path / "a.pdf"), None)) == [*"0123", "500^1"]


def test_a_filled_form_field_is_in_the_text(tmp_path):
    stream = b"BT /F 12 Tf 2 5 Td (Tenant) Tj ET"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[4 0 R]>>>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Annots[4 0 R]>>",
        b"<</Subtype/Widget/FT/Tx/T(who)/V(Tenant)/F 4/Rect[10 10 110 30]/AP<</N 5 0 R>>>>",
        b"<</Subtype/Form/BBox[0 0 100 20]/Resources<</Font<</F<</Subtype/Type1/BaseFont/Helvetica/Type/Font>>>>>>"
        b"/Length %d>>stream\n%s\nendstream" % (len(stream), stream),
    ]
    (tmp_path / "a.pdf").write_bytes(raw_pdf(objects))
    assert read_text(str(tmp_path / "a.pdf"), None) == "Tenant"


def raw_pdf(objects):
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF"


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.pdf", lambda: pdf_of(None, None), "is a scan"),
        ("a.pdf", lambda: pdf_of("One.", "Two.", None), "no text as page 3"),
        ("a.pdf", lambda: pdf_of("One.", "Two.", None, stamp="Page 7"), "no text as page 3"),
        ("a.pdf", lambda: pdf_of(None, None, stamp="Filed by the court. " * 7), "is a scan"),
        ("a.pdf", lambda: pdf_of("One.", password="secret"), "is encrypted"),
        ("a.pdf", lambda: pdf_of("One.", "Two.")[:-300], "cut short"),
        ("a.docx", lambda: as_bytes(docx.Document())[:9000], "is damaged"),
        ("a.docx", lambda: as_bytes(docx.Document()), "has no text"),
        ("a.docx", lambda: (SAVED / "encrypted.docx").read_bytes(), "is encrypted"),
        ("a.html", lambda: "<p>Café".encode("cp1252"), "--dataset_encoding"),
        ("a.txt", lambda: b" \n", "is empty"),
        ("a.xlsx", lambda: as_bytes(workbook()), "is not a document"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_row_and_the_cause(load, tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content())
    with pytest.raises(Refused, match=rf"rows.jsonl line 1 names {name} in `file`, which .*{said}"):
        load([{"file": name, "question": "Who?", "answer": "I."}])
    with pytest.raises(Refused, match=f"{name} .*{said}"):
        read_text(str(tmp_path / name), None)


@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods"])
def test_a_cell_is_read_as_it_is_shown(load, suffix):
    content = as_bytes(workbook()) if suffix == ".xlsx" else (SAVED / f"questions{suffix}").read_bytes()
    rows = load(content, file=f"questions{suffix}").train
    assert [trained(row) for row in rows] == [[f"{shown}<|im_end|>"] for *_, shown in FORMATTED]


def test_a_hidden_row_never_gives_its_number_to_another(load):
    (book := workbook()).active.row_dimensions[2].hidden = True
    with pytest.raises(Refused, match=r"sheet Sheet row 2 has a number .* Unhide"):
        load(as_bytes(book), file="a.xlsx")


def test_titles_merged_cells_and_other_sheets(load, tmp_path):
    (tmp_path / "a.txt").write_text("A lease.")
    book = openpyxl.Workbook()
    book.active.append(["How to fill in this workbook"])
    for title in ("Train", "Test set"):
        sheet = book.create_sheet(title)
        for row in (["Questions of 2024"], [], [None, "File name", "Question", "Answer"]):
            sheet.append(row)
        for name, asked in (("a.txt", "Who?"), (None, " When?\xa0")):
            sheet.append([None, name, asked, title])
        sheet.merge_cells("B4:B5")
    data = load(as_bytes(book), file="a.xlsx", val_dataset=str(tmp_path / "a.xlsx"))
    assert [trained(row)[0][:4] for row in (*data.train, *data.validation)] == ["Trai", "Trai", "Test", "Test"]
    assert "A lease.\n\nWhen?" in decoded(data.train[1]) and data.train[1].place.endswith("sheet Train row 5")
    assert trained(load(None, file="a.xlsx", suffix=":Test set").train[0]) == ["Test set<|im_end|>"]


def test_sheets_and_documents_are_not_left_out_for_a_word_in_their_name(load, tmp_path):
    book = workbook()
    for title in ("Training contracts", "Test"):
        book.copy_worksheet(book.active).title = title
    assert len(load(as_bytes(book), file="a.xlsx").train) == 3 * len(FORMATTED)
    for name in ("2023/report.html", "2024/report.md"):
        (path := tmp_path / "reports" / name).parent.mkdir(parents=True)
        path.write_text("A report.")
    assert len(load(None, file="reports").train) == 2
    (tmp_path / "reports/link.txt").symlink_to(tmp_path / "a.xlsx")
    for read in (lambda: load(None, file="reports"), lambda: read_documents([str(tmp_path / "reports")], SftOptions())):
        with pytest.raises(Refused, match=r"link\.txt is a link to"):
            read()


def zip_bomb(path, original, member):
    """Replace `member` by 2 GiB of spaces. One compressed MiB is repeated, because compressing them all is slow."""
    packer = zlib.compressobj(9, wbits=-15)
    packed = (packer.compress(b" " * 2**20) + packer.flush(zlib.Z_FULL_FLUSH)) * 2047 + packer.flush()
    with zipfile.ZipFile(io.BytesIO(original)) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, packed if name == member else source.read(name))
        entry = target.getinfo(member)
        entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, 2047 * 2**20


def pdf_bomb(path):
    packer = zlib.compressobj(9)
    chunks = [packer.compress(b"BT /F 9 Tf (a) Tj ET " * 50000) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2)]
    twice = zlib.compress(chunks[0] + chunks[1] * 3000)
    pages = b"<</Type/Pages/Kids[3 0 R]/Count 1>>", b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]/Contents 4 0 R>>"
    stream = b"<</Filter[/FlateDecode/FlateDecode]/Length %d>>stream\n%s\nendstream" % (len(twice), twice)
    path.write_bytes(raw_pdf([b"<</Type/Catalog/Pages 2 0 R>>", *pages, stream]))


def far_corner(path):
    (book := workbook()).active["XFD1048576"] = "x"
    book.save(path)


BOMBS = {
    "a.docx": lambda path: zip_bomb(path, as_bytes(docx.Document()), "word/document.xml"),
    "a.xlsx": lambda path: zip_bomb(path, as_bytes(workbook()), "xl/worksheets/sheet1.xml"),
    "sparse.xlsx": far_corner,
    "a.pdf": pdf_bomb,
}
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (5 * 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from pathlib import Path
from longspan import Refused
from longspan.dataset.formats.files import File
from longspan.dataset.formats.read import read_text
from longspan.dataset.formats.workbooks import sheets_of
for name in sys.argv[1:]:
    try:
        print(len(sheets_of(File(Path(name), name)) if name.endswith("xlsx") else read_text(name, None)))
    except Refused as error:
        print(error)
"""


@pytest.mark.slow
def test_small_files_that_unpack_to_gigabytes_are_refused_within_caps_on_memory_and_time(tmp_path):
    for name, write in BOMBS.items():
        write(tmp_path / name)
        assert (tmp_path / name).stat().st_size < 2**22
    (tmp_path / "good.pdf").write_bytes(pdf_of("Fine."))
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *BOMBS, "good.pdf"], cwd=tmp_path, capture_output=True, text=True
    )
    *refusals, after = done.stdout.splitlines()
    assert [bool(re.search("the limit|far too large", line)) for line in refusals] == [True] * 4, done
    assert after == str(len("Fine."))


def test_a_file_that_takes_too_long_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "MOST_SECONDS", 0)
    (tmp_path / "a.html").write_text("<p>Slow" * 10**6)
    with pytest.raises(Refused, match="takes over 0 seconds"):
        read_text(str(tmp_path / "a.html"), None)


def test_a_folder_with_its_workbook_trains_on_the_questions_and_infer_builds_the_same_prompt(
    load, options, tmp_path, capsys
):
    write_folder(folder := tmp_path / "contracts", 4)
    (folder / "~$questions.xlsx").write_text("Excel's lock file")
    rows = load(None, file="contracts").train
    assert [trained(row) for row in rows] == [[f"{x}<|im_end|>"] for n in range(1, 5) for _, x in invent(n)[1]]
    found = longspan.data(model=options["model"], dataset=folder, max_length=2000, full_samples=True)
    assert [x["format"] for x in found["documents"]] == [".pdf", ".docx", ".html"]
    assert "\n  ## 2. Fees\n" in capsys.readouterr().out and "\n| Weekday |" in found["samples"][0]["text"]
    with longspan.load(options["model"], rope_scaling="none", max_model_len=2000, max_new_tokens=1) as model:
        reply = model.ask("Who is the supplier?", file=folder / "agreement-01.pdf")
    assert reply.prompt_tokens == (rows[0].labels != -100).argmax()
    (folder / "questions.xlsx").unlink()
    assert len(load(None, file="contracts").train) == 4
    assert re.findall("# agreement-0(.)", read_documents([str(folder)], SftOptions()).text) == [*"1234"]


def test_a_sheet_of_questions_under_other_headings_is_not_left_out(load, tmp_path):
    book = openpyxl.Workbook()
    for row in (["Question", "Answer"], ["Who?", "I."]):
        book.active.append(row)
    for row in (["Asked", "Told"], ["When?", "Now."], ["Where?", "Here."]):
        (book["More"] if "More" in book else book.create_sheet("More")).append(row)
    with pytest.raises(Refused, match=r"sheet More of .*a.xlsx has questions, .* to read: '.*a.xlsx:Sheet'"):
        load(as_bytes(book), file="a.xlsx")
    assert len(load(None, dataset=f"{tmp_path}/a.xlsx:Sheet").train) == 1
