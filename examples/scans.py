"""Invent a folder of scanned delivery notes and two sheets of questions about them, for the manual.

    python examples/scans.py scans

Each PDF is a tilted, speckled picture with no text layer. `train.csv` and `test.csv` ask about different notes.
"""

import csv
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter, ImageFont

NOTES = {"train": range(1, 17), "test": range(17, 23)}
PLACES = ["Alder", "Birch", "Cedar", "Elm", "Hazel", "Juniper", "Larch", "Maple", "Oak", "Rowan", "Willow", "Yew"]
TRADES = ["Bakery", "Books", "Cycles", "Dairy", "Ferries", "Glass", "Joinery", "Laundry", "Pottery", "Tailors"]
GOODS = ["paper", "candles", "nails", "soap", "rope", "tiles"]
STAMPS = {"PAID": "Yes", "OVERDUE": "No"}
SIZE = (744, 1052)  # A5 at 128 dpi


def invent(number: int) -> tuple[Image.Image, list[tuple[str, str]]]:
    """Return a scanned note, and questions about it with their answers."""
    draw = random.Random(number)
    sender, receiver = (f"{place} {draw.choice(TRADES)}" for place in draw.sample(PLACES, 2))
    boxes, total, stamp = draw.randrange(2, 60), draw.randrange(100, 999), draw.choice(list(STAMPS))
    lines = [f"From: {sender}", f"To: {receiver}", f"{boxes} boxes of {draw.choice(GOODS)}", f"Total: ${total}"]
    page = Image.new("RGB", SIZE, "ivory")
    pen = ImageDraw.Draw(page)
    pen.text((60, 70), f"Delivery note {number}", "black", ImageFont.load_default(64))
    pen.multiline_text((60, 240), "\n".join(lines), "black", ImageFont.load_default(50), spacing=60)
    corner, font = (draw.randrange(80, 300), draw.randrange(740, 880)), ImageFont.load_default(80)
    left, top, right, bottom = pen.textbbox(corner, stamp, font)
    pen.text(corner, stamp, "firebrick", font)
    pen.rectangle((left - 20, top - 20, right + 20, bottom + 20), outline="firebrick", width=6)
    pen.point([(draw.randrange(SIZE[0]), draw.randrange(SIZE[1])) for _ in range(3000)], "gray")
    scan = page.rotate(draw.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor="white")
    return scan.filter(ImageFilter.GaussianBlur(0.7)), [
        ("Who is the customer?", receiver),
        ("How much was delivered?", f"{boxes} boxes"),
        ("Is the bill settled?", STAMPS[stamp]),
    ]


def write_folder(folder: Path) -> None:
    folder.mkdir(parents=True)
    for split, numbers in NOTES.items():
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            sheet = csv.writer(file)
            sheet.writerow(["File name", "Question", "Answer"])
            for number in numbers:
                scan, questions = invent(number)
                scan.save(path := folder / f"note-{number:02}.pdf", resolution=128)
                sheet.writerows([path.name, question, answer] for question, answer in questions)


if __name__ == "__main__":
    target = Path(sys.argv[1] if len(sys.argv) > 1 else "scans")
    if target.exists():
        sys.exit(f"{target} already exists. Name a new folder.")
    write_folder(target)
    print(f"Wrote {sum(map(len, NOTES.values()))} scanned notes, train.csv and test.csv to {target}.")
