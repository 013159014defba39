"""Tiny models, and the stock model as the reference for loss and gradients."""

import copy
import itertools
import json
import math

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import longspan
from longspan.train.setup import set_up
from longspan.utils.notices import collected

VOCABULARY = 97
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def tiny_config(family="qwen2", **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "initializer_range": 0.25,  # large, so that attention is sharp and a wrong mask shows
        "tie_word_embeddings": False,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return AutoConfig.for_model(family, **sizes | changes)


def tiny_model(family="qwen2", lora=None, device="cpu", **changes):
    """fp32 with eager attention. `lora` is a dict of LoraConfig arguments; B starts away from zero."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes), attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return (model if lora is None else with_lora(model, **lora)).to(device).train()


def with_lora(model, spread=0.1, **arguments):
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = get_peft_model(model, LoraConfig(**defaults | arguments))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.normal_(std=spread)
    return model


def tiled(model, tile_size, **settings):
    return longspan.prepare(copy.deepcopy(model), tile_size=tile_size, **settings)


def random_ids(*shape, seed=0, device="cpu"):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def batch_of(rows, layout):
    ids, labels = (list(column) for column in zip(*rows, strict=True))
    if layout == "packed":
        return {
            "input_ids": torch.cat(ids)[None],
            "labels": torch.cat([torch.cat([row.new_tensor([-100]), row[1:]]) for row in labels])[None],
            "position_ids": torch.cat([torch.arange(len(row), device=row.device) for row in ids])[None],
        }
    columns = {"input_ids": (ids, 0), "labels": (labels, -100), "attention_mask": ([row * 0 + 1 for row in ids], 0)}
    return {name: pad_sequence(column, True, filler, layout) for name, (column, filler) in columns.items()}


def gradients(model):
    named = model.named_parameters()
    found = {name: parameter.grad.clone() for name, parameter in named if parameter.grad is not None}
    model.zero_grad()
    return found


def step(model, **batch):
    """(loss, gradients) of one call."""
    loss = model(**batch).loss
    loss.backward()
    return loss.item(), gradients(model)


def reference(model, rows):
    """(loss, gradients) of the stock model, one (ids, labels) row at a time, averaged over all labelled tokens."""
    assert not hasattr(model, "_longspan")
    count = max(1, sum(int((labels[1:] != -100).sum()) for _, labels in rows))
    total = 0.0
    for ids, labels in rows:
        loss = model(input_ids=ids[None], labels=labels[None], num_items_in_batch=count, use_cache=False).loss
        loss.backward()
        total += loss.item()
    return total, gradients(model)


def flat(found):
    return torch.cat([found[name].flatten().double() for name in sorted(found)])


def relative_error(got, want):
    return ((flat(got) - flat(want)).norm() / flat(want).norm()).item()


def assert_match(got, want):
    (loss, found), (wanted_loss, wanted) = got, want
    assert abs(loss - wanted_loss) <= 1e-4
    assert wanted
    assert found.keys() == wanted.keys()
    floor = 1e-6 * math.hypot(*(x.double().norm() for x in wanted.values()))
    for name, gradient in wanted.items():
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm() + floor, name


class Shapes(TorchDispatchMode):
    """Records the shape of every dense tensor that any op returns, and counts matrix products."""

    def __init__(self):
        super().__init__()
        self.seen, self.products = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.products += func is torch.ops.aten.mm.default
        fresh = not func.is_view and not func._schema.is_mutable
        self.seen += [x.shape for x in tree_leaves(result) if fresh and torch.is_tensor(x) and not x.is_sparse]
        return result


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML):
    """One token per byte. It adds BOS by itself, and pads with its end-of-turn token."""
    alphabet = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    ends = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends)


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": text} for text, role in zip(contents, roles, strict=False)]}


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def read_log(folder, key="loss"):
    lines = map(json.loads, (folder / "logging.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def stock_model(folder, **arguments):
    usual = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
    return AutoModelForCausalLM.from_pretrained(folder, **usual | arguments)


def rounded_to_4_bits(model):
    """The layers' matrices go through NF4 as flat lists of numbers, which every CPU reads alike."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for linear in (x for x in model.model.layers.modules() if isinstance(x, torch.nn.Linear)):
        packed = quantize_4bit(linear.weight.data.flatten(), quant_type="nf4", compress_statistics=True)
        linear.weight.data = dequantize_4bit(*packed).view_as(linear.weight)
    return model


def rows_of(options):
    rows = set_up(options | {"add_version": True}).data.train
    return [(torch.from_numpy(row.ids).long(), torch.from_numpy(row.labels).long()) for row in rows]


def flags(options):
    return ["sft", *(word for name, value in options.items() for word in (f"--{name}", str(value)))]


def with_notices(function, *arguments, **keywords):
    """Its result, and what it has told the user."""
    with collected() as notices:
        return function(*arguments, **keywords), notices
