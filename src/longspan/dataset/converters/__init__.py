"""Turns the bytes of a PDF, a Word file or a web page into Markdown, and those of a workbook into rows of cells.

`pdf.py`, `word.py`, `html.py` and `sheets.py` call the libraries of the `docs` extra, and `pages.py` draws a PDF's
pages. They run in a child process, which `guard.py` starts and watches: a small file can unpack to gigabytes, and a
library in C or Rust cannot be interrupted.
"""
