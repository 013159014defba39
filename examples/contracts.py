"""Invent a folder of contracts and a workbook of questions about them, for the manual's first example.

    python examples/contracts.py contracts

The contracts are PDF, Word, Markdown and HTML files in turn. Writing them needs: pip install fpdf2 python-docx openpyxl
"""

import html
import random
import sys
from pathlib import Path

import docx
import fpdf
import openpyxl

# A document is a list of blocks. Each has a kind, and a text, a list of items or a table's rows.
Block = tuple[str, str | list[str] | list[list[str]]]

CONTRACTS = 16
PLACES = ["Alder", "Birch", "Cedar", "Elm", "Hazel", "Juniper", "Larch", "Maple", "Oak", "Rowan", "Willow", "Yew"]
TRADES = ["Bakery", "Books", "Cycles", "Dairy", "Ferries", "Glass", "Joinery", "Laundry", "Pottery", "Tailors"]
SERVICES = ["cleaning the offices", "watering the plants", "testing the alarms", "sorting the post", "mending the roof"]


def invent(number: int) -> tuple[list[Block], list[tuple[str, str]]]:
    """Return a contract, and questions about it with their answers."""
    draw = random.Random(number)
    supplier, client = (f"{place} {draw.choice(TRADES)} Ltd" for place in draw.sample(PLACES, 2))
    fee, notice, months = f"${draw.randrange(12, 98) * 100:,}", draw.randrange(2, 19) * 5, draw.randrange(2, 9) * 6
    blocks: list[Block] = [
        ("title", f"Services Agreement {number}"),
        ("text", f"This agreement is between {supplier} (the Supplier) and {client} (the Client)."),
        ("heading", "1. Services"),
        ("text", "The Supplier shall provide these services with reasonable care and skill:"),
        ("list", draw.sample(SERVICES, 3)),
        ("heading", "2. Fees"),
        ("text", f"The Client shall pay a monthly fee of {fee}. Extra work is charged at these rates:"),
        ("table", [["Time", "Hourly rate"], *([day, f"${draw.randrange(30, 90)}"] for day in ("Weekday", "Weekend"))]),
        ("heading", "3. Term"),
        (
            "text",
            f"This agreement runs for {months} months. Either party may end it on {notice} days of written notice.",
        ),
    ]
    return blocks, [
        ("Who is the supplier?", supplier),
        ("What is the monthly fee?", fee),
        ("How long is the notice?", f"{notice} days"),
        ("How long does the agreement run?", f"{months} months"),
    ]


def write_markdown(blocks: list[Block], path: Path) -> None:
    parts = []
    for kind, content in blocks:
        if kind == "table":
            header, *rows = content
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)))
        elif kind == "list":
            parts.append("\n".join(f"- {item}" for item in content))
        else:
            parts.append({"title": "# ", "heading": "## ", "text": ""}[kind] + str(content))
    path.write_text("\n\n".join(parts) + "\n", "utf-8")


def as_html(blocks: list[Block]) -> str:
    def tagged(tag: str, *texts: str) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    parts = []
    for kind, content in blocks:
        if kind == "table":
            parts.append(f"<table>{''.join('<tr>' + tagged('td', *row) + '</tr>' for row in content)}</table>")
        elif kind == "list":
            parts.append(f"<ul>{tagged('li', *content)}</ul>")
        else:
            parts.append(tagged({"title": "h1", "heading": "h2", "text": "p"}[kind], str(content)))
    return "\n".join(parts)


def write_html(blocks: list[Block], path: Path) -> None:
    head = "<meta charset=utf-8><style>body { font: 12pt serif }</style><script>console.log('opened')</script>"
    path.write_text(f"<!doctype html><html><head>{head}</head><body>{as_html(blocks)}</body></html>", "utf-8")


def write_pdf(blocks: list[Block], path: Path) -> None:
    pdf = fpdf.FPDF()
    pdf.core_fonts_encoding = "cp1252"  # which has the bullet
    pdf.add_page()
    pdf.write_html(as_html(blocks), ul_bullet_char="•")
    pdf.output(str(path))


def write_word(blocks: list[Block], path: Path) -> None:
    document = docx.Document()
    for kind, content in blocks:
        if kind == "table":
            table = document.add_table(0, len(content[0]))
            for row in content:
                for cell, text in zip(table.add_row().cells, row, strict=True):
                    cell.text = text
        elif kind == "list":
            for item in content:
                document.add_paragraph(str(item), "List Bullet")
        else:
            document.add_paragraph(str(content), {"title": "Heading 1", "heading": "Heading 2", "text": None}[kind])
    document.save(str(path))


WRITERS = {".pdf": write_pdf, ".docx": write_word, ".md": write_markdown, ".html": write_html}


def write_folder(folder: Path, count: int = CONTRACTS) -> None:
    folder.mkdir(parents=True)
    workbook = openpyxl.Workbook()
    workbook.active.title = "Questions"
    workbook.active.append(["File name", "Question", "Answer"])
    for number in range(1, count + 1):
        blocks, questions = invent(number)
        suffix = list(WRITERS)[(number - 1) % len(WRITERS)]
        WRITERS[suffix](blocks, path := folder / f"agreement-{number:02}{suffix}")
        for question, answer in questions:
            workbook.active.append([path.name, question, answer])
    workbook.save(folder / "questions.xlsx")


if __name__ == "__main__":
    target = Path(sys.argv[1] if len(sys.argv) > 1 else "contracts")
    if target.exists():
        sys.exit(f"{target} already exists. Name a new folder.")
    write_folder(target)
    write_pdf(invent(CONTRACTS + 1)[0], new := target.parent / f"{target.name}-new.pdf")
    print(f"Wrote {CONTRACTS} contracts and questions.xlsx to {target}, and one more contract to {new}.")
