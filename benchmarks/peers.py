"""How each entrant of the race is started.

The peers' settings are the fastest that trials on other prompts found on two AVX2 cores. Where a token more in a pass
costs less, as with AVX-512's bf16, longer drafts pay: tune them again before racing there.
"""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from specpool.host.ports import free_port
from specpool.host.resources import usable_cores

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 8
PLAIN, AUTO, INT8 = "specpool-plain", "specpool-auto", "specpool-int8"
LLAMA_PLAIN = "llama-plain"
BF16_PEERS = (LLAMA_PLAIN, "llama-spec", "vllm-plain", "vllm-spec")
Q8_PEERS = ("llama-q8-plain", "llama-q8-spec")
# Those that are compared closely run next to each other, where the machine's speed has had least time to drift.
NAMES = ("vllm-plain", "vllm-spec", LLAMA_PLAIN, PLAIN, AUTO, "llama-spec", *Q8_PEERS, INT8)


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...]
    port_flags: tuple[str, ...] = ("--port",)  # HTTP first
    environment: Mapping[str, str] = field(default_factory=dict)
    slots: int = 1  # caches that share nothing, so that each needs the chat template's preamble from the warm-up

    def on_free_ports(self) -> tuple[list[str], int]:
        """The whole command, and its HTTP port."""
        ports = {flag: free_port() for flag in self.port_flags}
        words = [word for flag, port in ports.items() for word in (flag, str(port))]
        return [*self.command, *words], ports[self.port_flags[0]]


Entrant = Callable[[int], Launch]  # by the number of clients, since a peer is tuned for each


def entrants(llama_folder: Path | None, vllm_venv: Path | None) -> dict[str, Entrant]:
    """Those that can run with what is given, in the order of their turns."""
    found = {
        PLAIN: _specpool("--speculation", "off"),
        AUTO: _specpool("--draft", DRAFT),
        INT8: _specpool("--draft", DRAFT, "--quantization", "int8"),
    }
    if llama_folder:
        sizes = ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "3"]
        lookup = ["--spec-type", "ngram-simple", *sizes]
        both = ["--spec-type", "ngram-simple,draft-simple", *sizes, "-md", str(llama_folder / "draft-q8_0.gguf")]
        both += ["--spec-draft-n-max", "7", "--spec-draft-p-min", "0.5"]
        # The draft model pays only where a pass waits on memory: for one client, in bf16.
        found |= {
            LLAMA_PLAIN: _llama(llama_folder, "bf16"),
            "llama-spec": _llama(llama_folder, "bf16", alone=both, crowded=lookup),
            "llama-q8-plain": _llama(llama_folder, "q8_0"),
            "llama-q8-spec": _llama(llama_folder, "q8_0", alone=lookup, crowded=lookup),
        }
    if vllm_venv:
        # On AVX2 each token in vLLM's bf16 pass costs as much as the first, so rare and short drafts lose least.
        ngram = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_min": 3, "prompt_lookup_max": 4}
        found |= {"vllm-plain": _vllm(vllm_venv), "vllm-spec": _vllm(vllm_venv, ngram)}
    return {name: found[name] for name in NAMES if name in found}


def _specpool(*flags: str) -> Entrant:
    command = (sys.executable, "-m", "specpool", "serve", "--target", TARGET, *flags)
    return lambda _: Launch(command, ("--http-port", "--grpc-port"))


def _llama(folder: Path, precision: str, *, alone: Sequence[str] = (), crowded: Sequence[str] = ()) -> Entrant:
    """`alone` has the further flags for one client, and `crowded` those for several."""

    def launch(clients: int) -> Launch:
        command = [str(folder / "build/bin/llama-server"), "-m", str(folder / f"target-{precision}.gguf")]
        command += ["--host", "127.0.0.1", "-t", str(usable_cores()), "-c", "4096", "-np", str(clients)]
        # Reading the weights into huge pages is faster than mapping the file.
        command += ["--load-mode", "none"]
        # Without a cache in RAM to move them to, idle slots keep the chat template's preamble.
        command += alone if clients == 1 else ["-kvu", "--cache-ram", "0", *crowded]
        return Launch(tuple(command), environment={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}, slots=clients)

    return launch


def _vllm(venv: Path, speculation: Mapping[str, object] | None = None) -> Entrant:
    command = [str(venv / "bin/vllm"), "serve", TARGET, "--host", "127.0.0.1", "--dtype", "bfloat16"]
    command += ["--max-model-len", "2048", "--max-num-seqs", str(CLIENTS), "--enforce-eager"]
    if speculation:
        command += ["--speculative-config", json.dumps(speculation)]
    libraries = [venv.resolve() / "lib" / name for name in ("libtcmalloc_minimal.so.4", "libiomp5.so")]
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        # The model runs in the engine's own process, on every core. Left alone, vLLM keeps one core back from it.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "OMP_NUM_THREADS": str(usable_cores()),
        "LD_PRELOAD": ":".join(str(library) for library in libraries if library.exists()),
    }
    return lambda _: Launch(tuple(command), environment=environment)
