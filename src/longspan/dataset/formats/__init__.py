"""Parses files into records. Nothing here interprets a record's keys, except to find a table's header.

Start at `read.py`, which picks the parser: `json_rows.py`, `tables.py` (CSV and TSV), `workbooks.py`, `arrow.py`
(Parquet and Arrow) or `documents.py`. `files.py` opens a file, decompresses it and detects its text encoding.
"""
