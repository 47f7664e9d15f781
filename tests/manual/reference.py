"""Writes the table of docs/configuration.md from the commands' own flags: `make docs`."""

from collections import defaultdict

from surface.surface import ROOT, commands

PAGE = ROOT / "docs/configuration.md"
MARK = "<!-- What follows is written by `make docs`. -->\n"


def page():
    """A flag stands once, with all the commands that have it with the same meaning."""
    users = defaultdict(list)
    for name, parser in commands().items():
        for action in (each for each in parser._actions if each.dest != "help"):
            value = action.metavar or "|".join(action.choices or ()) or action.dest.upper() * (action.nargs != 0)
            meaning = (action.help or "") % {"default": action.default}
            if action.default not in (None, False, []) and "default" not in meaning:
                meaning = f"{meaning} (default {action.default})".strip()
            flag = f"{', '.join(action.option_strings)} {value}".strip()
            cells = (cell.replace("|", "\\|").replace("<", "&lt;") for cell in (f"`{flag}`", meaning))
            users[tuple(cells)].append(name)
    rows = (f"| {flag} | {', '.join(names)} | {meaning} |\n" for (flag, meaning), names in sorted(users.items()))
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n| Flag | Commands | |\n|---|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    PAGE.write_text(page())
