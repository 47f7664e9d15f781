"""`specpool check` on a pool that has no target."""

from specpool.cli.main import main
from support.deployment import Command
from support.waiting import wait_until
from support.web import metrics

DEVICE = "emulated:rtx4090-qwen3"


def test_check_wakes_a_pool_at_zero_with_a_request_and_says_so_if_nothing_comes(deploy, tmp_path, capsys):
    pool = deploy(DEVICE, "--ready-without-targets", "--outage-timeout=600")
    wait_until(lambda: "listening" in pool.gateway.log)
    check = Command(tmp_path, "check", f"--address={pool.address}", "--timeout=600")
    try:
        wait_until(lambda: metrics(pool.url)["outstanding_requests"] == 1)
        assert main(["check", f"--address={pool.address}", "--timeout=0.2"]) == 1
        assert "no target has taken a request within 0.2 s" in capsys.readouterr().err
        pool.add_target()
        pool.ready()
        assert check.wait() == 0, check.log
        assert "generated 8 tokens" in check.log
    finally:
        check.kill()
