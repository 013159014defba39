"""NVIDIA cards that `plan --gpu` knows, with the figures of their data sheets."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    gib: float  # memory as CUDA reports it, which is less than the advertised size
    half_tflops: float  # dense bf16 or fp16, summed in fp32
    single_tflops: float  # fp32, without TF32
    memory_rate: float  # GB/s
    host_rate: float  # GB/s over PCIe, estimated for a long copy
    peer_rate: float  # estimated GB/s to another card in the machine, over NVLink or else through CPU memory
    has_bfloat16: bool = True


CARDS = {
    "t4": Card("T4", 14.5, 65, 8.1, 320, 10, 5, has_bfloat16=False),
    "rtx3090": Card("RTX 3090", 23.5, 71, 35.6, 936, 20, 10),
    "rtx4090": Card("RTX 4090", 23.5, 165, 82.6, 1008, 20, 10),
    "rtx5090": Card("RTX 5090", 31.3, 209, 104.8, 1792, 40, 20),
    "a10": Card("A10", 22.0, 125, 31.2, 600, 20, 10),
    "l4": Card("L4", 22.0, 121, 30.3, 300, 20, 10),
    "a6000": Card("RTX A6000", 47.4, 155, 38.7, 768, 20, 10),
    "l40s": Card("L40S", 44.3, 362, 91.6, 864, 20, 10),
    "a100-40gb": Card("A100 40GB", 39.3, 312, 19.5, 1555, 20, 200),
    "a100": Card("A100 80GB", 79.1, 312, 19.5, 2039, 20, 200),
    "h20": Card("H20", 95.0, 148, 44, 4000, 40, 350),
    "h100-pcie": Card("H100 PCIe", 79.1, 756, 51, 2000, 40, 20),
    "h100-nvl": Card("H100 NVL", 93.0, 835, 60, 3900, 40, 20),
    "h100": Card("H100 SXM", 79.1, 989, 67, 3350, 40, 350),
    "h200": Card("H200", 139.7, 989, 67, 4800, 40, 350),
    "b200": Card("B200", 178.3, 2250, 75, 8000, 40, 650),
}
USUAL_CARD = CARDS["a100"]  # its speeds are assumed for a card that is not in the table


def find_card(name: str) -> str | None:
    """The key in `CARDS` for a name as people or the driver write it: "RTX 4090", "NVIDIA A100-SXM4-40GB"."""
    words = set(re.findall(r"[a-z]?\d+[a-z]*|pcie|nvl", name.lower().replace("rtx", " ")))
    if re.search("laptop|mobile", name, re.IGNORECASE):
        return None
    return next((key for key in CARDS if set(key.removeprefix("rtx").split("-")) <= words), None)


def card_key(name: str) -> str:
    if key := find_card(name):
        return key
    raise ValueError(
        f"it must be one of {', '.join(CARDS)}. For another card, name a similar one and set --device_memory"
    )
