import io

from specpool_loadgen.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def tell_for_25_s(stream):
    now_s = 0
    with Progress(stream, lambda: now_s) as progress:
        tell = progress.step("work")
        for now_s in range(1, 26):
            tell(now_s / 25, "going well")
    return stream.getvalue()


def test_a_log_gets_a_few_whole_lines():
    assert tell_for_25_s(io.StringIO()) == "work\nwork: 40%, going well\nwork: 80%, going well\n"


def test_a_terminal_gets_one_line_that_is_erased_at_the_end():
    shown = tell_for_25_s(Terminal())
    assert "\n" not in shown
    assert shown.count("going well") == 25
    assert shown.endswith("\r\x1b[K")
