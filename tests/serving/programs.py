"""The real transformers 4.57, llama.cpp and Ollama, as `make test-serving` installs them. Servers stay on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch

TOOLS = Path(os.environ.get("SERVING_TOOLS", ".venv/serving")).absolute()
# Each program has its own environment, because each brings its own version of libggml.
OLLAMA, LLAMA_PROGRAMS, LLAMA_CPP = TOOLS / "ollama/bin/ollama", TOOLS / "llama/bin", TOOLS / "llama.cpp"
_PATIENCE = 600  # seconds, so that a server that hangs fails the test
_READ_WITH_4 = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
result, text, *folders = sys.argv[1:]
found = []
for folder in folders:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    found.append((ids, tokenizer(text).input_ids, model(torch.tensor([ids])).logits.detach()[0, -64:].clone()))
torch.save(found, result)
"""


def read_with_transformers_4(folders, text, scratch):
    """For each folder: the tokens of `text` as a question, its tokens as plain text, and the last 64 logits."""
    variables = os.environ | {"PYTHONPATH": str(TOOLS / "transformers4"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", _READ_WITH_4, scratch / "4.pt", text, *folders], env=variables, check=True)
    return torch.load(scratch / "4.pt")


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def ask(self, path, **content):
        request = Request(f"http://127.0.0.1:{self.port}{path}", json.dumps(content).encode() if content else None)
        request.add_header("Content-Type", "application/json")
        with build_opener(ProxyHandler({})).open(request, timeout=_PATIENCE) as answer:
            return json.load(answer)

    @contextmanager
    def running(self, command, ready, log, variables=None):
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=variables) as process:
            try:
                while not self._answers(ready):
                    assert process.poll() is None, log.read_text()
                    time.sleep(0.1)
                yield self
            finally:
                process.terminate()

    def _answers(self, path):
        with suppress(OSError):
            return bool(self.ask(path))


def llama_server(gguf, context, scratch):
    server = Server()
    flags = ["--model", gguf, "--jinja", "--ctx-size", str(context), "--offline", "--threads", "1", "--parallel", "1"]
    place = ["--host", "127.0.0.1", "--port", str(server.port)]
    return server.running([LLAMA_PROGRAMS / "llama-server", *flags, *place], "/health", scratch / "llama.log")


class Ollama(Server):
    def __init__(self, home):
        super().__init__()
        own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{self.port}"}
        self._home, self._variables = home, os.environ | own | {"OLLAMA_NO_CLOUD": "1"}

    def serving(self):
        return self.running([OLLAMA, "serve"], "/api/version", self._home / "ollama.log", self._variables)

    def create(self, name, modelfile):
        command = [OLLAMA, "create", name, "--file", modelfile]
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True)
        assert not done.returncode, done.stderr[-500:]

    def chat(self, name, messages, options=(), **more):
        options = {"num_thread": 1, **dict(options)}
        try:
            return self.ask("/api/chat", model=name, messages=messages, stream=False, options=options, **more)
        except HTTPError as error:
            return json.load(error)

    def prompt(self, name, messages):
        """The prompt that Ollama builds, or its error."""
        answer = self.chat(name, messages, _debug_render_only=True)
        return answer.get("error") or answer["_debug_info"]["rendered_template"]
