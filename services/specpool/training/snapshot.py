"""A checkpoint of training: the weights, the optimizer's moments and the position, in one safetensors file."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from specpool.errors import StartupError
from specpool.host.cache import write_whole
from specpool.training.agreement import Agreement
from specpool.training.folder import read_stamped, stamp
from specpool.training.step import weights_of

_FORMAT = "specpool-training-checkpoint"


@dataclass
class Position:
    """The order of the data and the learning rate follow from this and the settings."""

    prompts: int  # how many the run uses, which a time limit may have cut
    before: Agreement
    allowed_s: float | None  # for training
    trained_s: float = 0.0
    step: int = 0


def save(path: Path, position: Position, optimizer: torch.optim.Optimizer) -> None:
    tensors = {f"{index}.weight": weight.detach() for index, weight in enumerate(weights_of(optimizer))}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}.{name}": value for name, value in state.items()}
    metadata = {"specpool": json.dumps(stamp(_FORMAT) | {"position": asdict(position)})}
    write_whole(path, lambda partial: save_file(tensors, partial, metadata))


def read_position(path: Path) -> Position | None:
    if not path.exists():
        return None
    try:
        with safe_open(path, framework="pt") as file:
            fields = read_stamped((file.metadata() or {}).get("specpool", ""), _FORMAT, path)["position"]
    except SafetensorError as error:
        raise StartupError(f"{path} is damaged ({error}); remove it to train again from the answers") from error
    return Position(**fields | {"before": Agreement(**fields["before"])})


@torch.no_grad()
def restore(path: Path, optimizer: torch.optim.Optimizer) -> None:
    """Loads the optimizer's state, and the weights that it trains."""
    states: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    weights = weights_of(optimizer)
    for key, tensor in load_file(path).items():
        index, _, name = key.partition(".")
        if name == "weight":
            weights[int(index)].copy_(tensor)
        else:
            states[int(index)][name] = tensor.clone()  # or it would keep the replaced file mapped
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(states)})
