"""This module runs inside each rank of the SGLang server, as its `--custom-weight-loader`. It may import only torch.

SGLang skips a name that it does not know and still reports success. So a sync first fills every parameter with
NaN, and whatever is still NaN at the end did not arrive. Findings go to a file, since an exception ends the server.
"""

import json
import traceback
from typing import Any

import torch

_set_aside: dict[str, torch.Tensor] = {}  # a lagging generator's own weights, during an evaluation


def checksum(flat: torch.Tensor) -> int:
    return int(flat.view(torch.int64).sum())


def views(flat: torch.Tensor, layout: list[Any], dtype: torch.dtype) -> list[tuple[str, torch.Tensor]]:
    """Return the tensors in the byte buffer `flat`. Each entry of `layout` is (name, shape, first byte, end)."""
    return [(name, flat[start:end].view(dtype).view(shape)) for name, shape, start, end in layout]


def load(model: torch.nn.Module, named_tensors: list[tuple[str, torch.Tensor]]) -> None:
    ((text, tensor),) = named_tensors
    order = json.loads(text)
    try:
        with torch.no_grad():
            problem = _carry_out(order, model, tensor)
        if tensor.is_cuda:
            torch.cuda.synchronize()  # the sender frees its buffer on our reply
    except Exception:
        problem = traceback.format_exc()
    with open(order["report"], "a", encoding="utf-8") as report:
        report.write(json.dumps(problem) + "\n")


def _carry_out(order: dict[str, Any], model: Any, flat: torch.Tensor) -> str:
    if order["action"] in ("load", "compare_adapters"):
        if "file" in order:
            flat = torch.from_file(order["file"], shared=True, size=order["size"], dtype=torch.uint8)
        if checksum(flat) != order["checksum"]:
            return f"the bucket that starts with {order['layout'][0][0]} arrived with another checksum"
        tensors = views(flat, order["layout"], getattr(torch, order["dtype"]))
        if order["action"] == "compare_adapters":
            others = [name for name, tensor in tensors if not _holds_adapter(model, name, tensor)]
            return f"{len(others)} adapters are not as they were sent, such as {others[0]}" if others else ""
        model.load_weights(tensors)
        return ""
    # A parameter of one element is a scale of SGLang's own, which no trainer sends.
    weights = {name: p for name, p in model.named_parameters() if p.is_floating_point() and p.numel() > 1}
    if order["action"] == "set_aside":
        _set_aside.update({name: weight.to("cpu", copy=True) for name, weight in weights.items()})
        return ""
    if order["action"] == "put_back":
        for name, weight in weights.items():
            weight.copy_(_set_aside.pop(name))
        return ""
    if order["action"] == "erase":
        for weight in weights.values():
            weight.fill_(torch.nan)
        return ""
    unset = [name for name, weight in weights.items() if weight.max().isnan()]
    return f"{len(unset)} weights were not set or are NaN, such as {', '.join(unset[:3])}" if unset else ""


def _holds_adapter(model: Any, name: str, whole: torch.Tensor) -> bool:
    """Return whether the server's only adapter slot holds this rank's part of `whole`."""
    module, side, _ = name.rsplit(".", 2)
    layer = model.get_submodule(module)
    if side == "lora_A":
        held, expected = layer.lora_a, layer.slice_lora_a_weights(whole)
    else:
        held, expected = layer.lora_b, layer.slice_lora_b_weights(whole)
    return torch.equal(held[0].cpu(), expected.cpu())
