import json

import pytest

from specpool.errors import StartupError
from specpool_loadgen.prompt_files import read_prompts
from specpool_loadgen.workloads import Request

TEXT = "naïve\u2028question 中"
QUESTION = Request(messages=[{"role": "user", "content": TEXT}])
ROWS = [
    (TEXT, QUESTION),
    ({"turns": [TEXT, "a follow-up"], "category": "qa"}, QUESTION),
    ({"conversations": [{"from": "gpt", "value": "hi"}, {"from": "human", "value": TEXT}]}, QUESTION),
    ({"custom_id": "1", "body": {"messages": QUESTION.messages}}, QUESTION),
    ({"prompt": TEXT, "max_tokens": 7}, Request(TEXT, options={"max_tokens": 7})),
    ({"prompt": [1, 2]}, Request([1, 2])),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_each_form_opens_in_each_encoding(encoding, newline, tmp_path):
    def read(name, text):
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        return read_prompts(tmp_path / name)

    rows, expected = map(list, zip(*ROWS, strict=True))
    assert read("a.jsonl", "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)) == expected
    assert read("a.json", json.dumps(rows, indent=2)) == expected
    assert read("a.txt", f"{TEXT}\n \n{TEXT}\n") == [QUESTION] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "no prompts"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2: not valid JSON"),
        (b'{"text": "a"}', "line 1: expected"),
        (b'[{"prompt": "a"}, 5]', "entry 2: expected"),
        (b'{"messages": []}', "line 1: expected"),
        (b'{"body": "messages"}', "line 1: expected"),
        (b'{"prompt": "a", "max_tokens": 0}', "line 1: expected"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_line(content, cause, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        read_prompts(tmp_path / "a.jsonl")
