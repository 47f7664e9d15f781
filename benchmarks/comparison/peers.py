"""How each entrant of the race is started.

The peers' settings are the fastest that trials on other prompts found, on two cores each of Ice Lake, Zen 5 and
Sapphire Rapids. Tune them again before racing on another kind of CPU. On Zen 5, zentorch made vLLM slower, and
compiling was not tried. On Zen 4, compiling gained nothing.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from comparison.loads import CONCURRENT, LONG, SAMPLED, SINGLE
from harness.models import DRAFT, MODELS, TARGET
from specpool.host.ports import free_port
from specpool.host.resources import usable_cores
from specpool.runner.backends.cpu.build import runnable_kernels

CLIENTS = 8
PLAIN, AUTO, INT8, INT4 = "specpool-plain", "specpool-auto", "specpool-int8", "specpool-int4"
LOOKUP_ONLY, MODEL_ONLY = "specpool-lookup", "specpool-model"  # each has one proposer
LLAMA_PLAIN, LLAMA_Q4 = "llama-plain", "llama-q4-plain"
UNQUANTIZED_PEERS = (LLAMA_PLAIN, "llama-spec", "vllm-plain", "vllm-spec")
Q8_PEERS = ("llama-q8-plain", "llama-q8-spec")
# Those that are compared closely run next to each other, where the machine's speed has had least time to drift.
_UNQUANTIZED = ("vllm-plain", "vllm-spec", LLAMA_PLAIN, PLAIN, AUTO, "llama-spec", LOOKUP_ONLY, MODEL_ONLY)
_QUANTIZED = (*Q8_PEERS, INT8, LLAMA_Q4, INT4)
NAMES = (*_UNQUANTIZED, *_QUANTIZED)
_DRAFTS = {"target": DRAFT, "reasoner": "self"}


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...]
    port_flags: tuple[str, ...] = ("--port",)  # HTTP first, then specpool's gRPC
    environment: Mapping[str, str] = field(default_factory=dict)
    slots: int = 1  # caches that share nothing, so that each needs the chat template's preamble from the warm-up

    def on_free_ports(self) -> tuple[list[str], list[int]]:
        """The whole command, and its ports."""
        ports = {flag: free_port() for flag in self.port_flags}
        words = [word for flag, port in ports.items() for word in (flag, str(port))]
        return [*self.command, *words], list(ports.values())


Entrant = Callable[[int], Launch]  # by the number of clients, since a peer is tuned for each


def entrants(
    model: str,
    llama_folder: Path | None,
    vllm_venv: Path | None,
    auto_flags: Sequence[str],
    variants: Mapping[str, Sequence[str]],
) -> dict[str, Entrant]:
    """Those that can run with what is given, in the order of their turns. `variants` has further specpools' flags."""
    draft = ("--draft", _DRAFTS[model]) if model in _DRAFTS else ()
    found = {
        PLAIN: _specpool(model, "--speculation", "off"),
        AUTO: _specpool(model, *draft, *auto_flags),
        INT8: _specpool(model, *draft, "--quantization", "int8"),
        INT4: _specpool(model, "--speculation", "off", "--quantization", "int4"),
    }
    if draft:
        found |= {LOOKUP_ONLY: _specpool(model), MODEL_ONLY: _specpool(model, *draft, "--lookup", "off")}
    if llama_folder:
        plain = {LLAMA_PLAIN: "bf16", Q8_PEERS[0]: "q8_0", LLAMA_Q4: "q4_0"}
        files = {name: llama_folder / f"{model}-{precision}.gguf" for name, precision in plain.items()}
        found |= {name: _llama(file) for name, file in files.items() if file.exists()}
    if llama_folder and model == "target":
        # The draft model pays only where a pass waits on memory, which is for one client.
        ngram = _llama_speculation("ngram-simple")
        # Long drafts cost less with AMD's bf16 instructions.
        least = {"avx512-bf16": 0.3, "amx": 0.6}.get(next(iter(runnable_kernels()), ""), 0.5)
        for name, base, confidence in (("llama-spec", LLAMA_PLAIN, least), (Q8_PEERS[1], Q8_PEERS[0], 0.6)):
            if base in found:
                found[name] = _llama(files[base], alone=_llama_drafts(llama_folder, confidence), crowded=ngram)
    if vllm_venv and model == "target":
        drafts = {"method": "draft_model", "model": DRAFT, "num_speculative_tokens": 4}
        found |= {"vllm-plain": _vllm(vllm_venv), "vllm-spec": _vllm(vllm_venv, drafts)}
    further = {f"specpool-{name}": _specpool(model, *flags) for name, flags in variants.items()}
    return {name: found[name] for name in NAMES if name in found} | further


def usual_loads(name: str) -> tuple[str, ...]:
    """Those that the aims need of an entrant."""
    if name in (PLAIN, AUTO):
        return (SINGLE, SAMPLED, *[LONG] * (name == AUTO), CONCURRENT)
    if name in (*UNQUANTIZED_PEERS, *_QUANTIZED):
        return (SINGLE, *[LONG] * (name == LLAMA_PLAIN), CONCURRENT)
    return (SAMPLED,)  # it is there for its text


def is_quantized(name: str) -> bool:
    return name in _QUANTIZED


def _specpool(model: str, *flags: str) -> Entrant:
    command = (sys.executable, "-m", "specpool", "serve", "--target", MODELS[model], *flags)
    return lambda _: Launch(command, ("--http-port", "--grpc-port"))


def _llama(file: Path, *, alone: Sequence[str] = (), crowded: Sequence[str] = ()) -> Entrant:
    """`alone` has the further flags for one client, and `crowded` those for several."""

    def launch(clients: int) -> Launch:
        command = [str(file.parent / "build/bin/llama-server"), "-m", str(file)]
        command += ["--host", "127.0.0.1", "-t", str(usable_cores()), "-np", str(clients)]
        command += ["-c", "4096" if clients == 1 else "8192"]  # which all the slots share
        # Reading the weights into huge pages is faster than mapping the file.
        command += ["--load-mode", "none"]
        # Without a cache in RAM to move them to, idle slots keep the chat template's preamble.
        command += alone if clients == 1 else ["-kvu", "--cache-ram", "0", *crowded]
        return Launch(tuple(command), environment={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}, slots=clients)

    return launch


def _llama_speculation(kinds: str) -> list[str]:
    return ["--spec-type", kinds, "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "3"]


def _llama_drafts(folder: Path, least_confidence: float) -> list[str]:
    flags = [*_llama_speculation("ngram-simple,draft-simple"), "-md", str(folder / "draft-q8_0.gguf")]
    return [*flags, "--spec-draft-n-max", "7", "--spec-draft-p-min", str(least_confidence)]


def _vllm(venv: Path, speculation: Mapping[str, object] | None = None) -> Entrant:
    libraries = [venv.resolve() / "lib" / name for name in ("libtcmalloc_minimal.so.4", "libiomp5.so")]
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "4",  # in GiB, enough for eight prompts and their answers in float32
        # Left alone, vLLM keeps one core back from the model.
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "LD_PRELOAD": ":".join(str(library) for library in libraries if library.exists()),
    }

    def launch(clients: int) -> Launch:
        # Without bf16 instructions each token in a bf16 pass costs as much as the first, so batches need float32.
        bf16 = "avx512-bf16" in runnable_kernels() or (clients == 1 and not speculation)
        command = [str(venv / "bin/vllm"), "serve", TARGET, "--host", "127.0.0.1"]
        command += ["--dtype", "bfloat16" if bf16 else "float32", "--max-model-len", "4096"]
        command += ["--max-num-seqs", str(CLIENTS)]
        if "amx" not in runnable_kernels():  # compiling gained nothing on Ice Lake, and a fifth on Sapphire Rapids
            command.append("--enforce-eager")
        if speculation:
            command += ["--speculative-config", json.dumps(speculation)]
        return Launch(tuple(command), environment=environment)

    return launch
