"""From a checkpoint to the files that a server loads.

`merge.py` adds the adapter to the weights a layer at a time, and `check.py` reads the result back with stock
transformers. `formats.py` adds the other files: `gguf.py` runs llama.cpp's converter, and `modelfile.py` writes
Ollama's Modelfile, with the chat template that `go_template.py` translates from Jinja.
"""
