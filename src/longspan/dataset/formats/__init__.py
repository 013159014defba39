"""From files to records. Nothing here knows what a record's keys mean, except to find a table's header.

Start at `read.py`. It opens `files.py`, decodes them with `encodings.py`, and parses them with `json_rows.py`,
`tables.py` or `arrow.py`.
"""
