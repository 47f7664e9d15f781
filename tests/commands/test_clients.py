"""The commands and the SDK as an installation with no extras has them."""

import subprocess
import sys

from specpool.host.ports import free_port

# Any import beyond the standard library, gRPC and protobuf fails, as it would in such an installation.
BARE = """
import sys

class OnlyTheSdk:
    def find_spec(self, name, path=None, target=None):
        allowed = {*sys.stdlib_module_names, "specpool", "grpc", "google", "typing_extensions"}
        if name.partition(".")[0] not in allowed:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, OnlyTheSdk())
from specpool.cli.main import main
sys.exit(main())
"""


def run(*words, stdin=b""):
    result = subprocess.run([sys.executable, "-c", BARE, *words], input=stdin, capture_output=True, timeout=60)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def test_generate_takes_an_argument_or_standard_input(pool):
    flags = (f"--address={pool.address}", "--seed=1", "--max-tokens=9", "--ignore-eos", "--logit-bias=40=3")
    text = pool.client.generate("the 中 fox", seed=1, max_tokens=9, ignore_eos=True, logit_bias={40: 3}).text
    assert run("generate", "the 中 fox", *flags) == (0, text + "\n", "")
    status, output, figures = run("generate", "--stats", *flags, stdin="the 中 fox".encode("utf-8-sig"))
    assert (status, output) == (0, text + "\n")
    assert figures.startswith("9 tokens")


def test_chat_sends_the_system_message(pool):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
    text = pool.client.chat(messages, seed=1, max_tokens=9).text
    flags = (f"--address={pool.address}", "--seed=1", "--max-tokens=9")
    assert run("chat", "hello", "--system=be brief", *flags) == (0, text + "\n", "")


def test_status_lists_the_workers(pool):
    _, table, _ = run("status", f"--address={pool.address}")
    assert table.startswith("tiny: ready")
    assert all(worker.id in table for worker in pool.workers())


def test_errors_take_one_line(pool):
    for words, stdin, cause in [
        (("generate", f"--address={pool.address}"), b"\xff", "not UTF-8"),
        (("generate", "x", "--top-p=2", f"--address={pool.address}"), b"", "top_p"),
        (("status", f"--address=127.0.0.1:{free_port()}"), b"", "unavailable"),
        (("serve", "--target=x"), b"", "[server] extra"),
    ]:
        status, _, message = run(*words, stdin=stdin)
        assert (status, len(message.splitlines())) == (1, 1)
        assert cause in message
