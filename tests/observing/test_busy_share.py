"""The busy share, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from specpool.telemetry import families


def test_the_share_reaches_back_to_the_last_scrape_that_is_ten_seconds_old(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(families, "time", clock)
    shared = families.Families("target", busy_s=50)

    def scrape(now_s, busy_s):
        clock.monotonic = lambda: now_s
        (share,) = (family for family in shared.common(0, busy_s, 0.5) if family.name == "specpool_busy_share")
        return share.samples[0].value

    assert scrape(104, 53) == pytest.approx(3 / 4)
    assert scrape(108, 54) == pytest.approx(4 / 8)
    assert scrape(115, 55) == pytest.approx(2 / 11)
    assert scrape(130, 55) == 0
    assert scrape(140, 66) == 1, "a pass that began before the window is counted when it ends"
