"""Small helpers that the other packages share.

Talking to the user: `errors.py`, `notices.py` (notes), `terminal.py` (tables and progress bars) and `text.py`.
The process: `stopping.py` (signals) and `streams.py` (broken stdout and stderr).
Hardware: `devices.py` (memory) and `cards.py` (GPU data sheets).
Locations: `files.py` (paths), `hubs.py` (Hugging Face and ModelScope) and `addresses.py` (loopback addresses).
`swap.py` changes an attribute or an item for the length of a `with` block.
"""
