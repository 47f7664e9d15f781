import json

import pytest

from surface.surface import RELEASED, breaks, present


def test_nothing_that_was_released_has_broken():
    assert breaks(json.loads(RELEASED.read_text()), present()) == []


def test_all_that_is_offered_is_guarded():
    assert present() == json.loads(RELEASED.read_text()), "run make surface"


CRD = "crd SpeculativeAutoscaler.specpool.io/v1alpha1.spec"


@pytest.mark.parametrize(
    ("name", "change", "is_break"),
    [
        ("proto specpool.v1.SamplingParams.seed", None, True),
        ("proto specpool.v1.SamplingParams.seed", {"is": [99, 3, False, "_seed"]}, True),
        ("cli serve --target", None, True),
        ("cli serve", {"required": ["draft", "target"]}, True),
        ("cli serve --dtype", {"choices": ["auto"]}, True),
        ("cli serve --host", {"choices": ["localhost"]}, True),
        ("cli serve --dtype", {"choices": ["auto", "float32", "bfloat16", "float16", "float8"]}, False),
        ("values.target.replicas", {"type": ["integer"]}, True),
        ("values.target.tensorParallel", {"maximum": 8}, True),
        ("values.target.tensorParallel", {"maximum": 128}, False),
        (f"{CRD}.mode", {"default": "Recommend"}, True),
        (f"{CRD}.budget", {"rules": ["self < 9"]}, True),
        (CRD, {"required": ["budget"]}, False),
    ],
)
def test_the_guard_tells_a_break_from_an_addition(name, change, is_break):
    before, after = present(), present() | {"cli serve --new": {}}
    facts = after.pop(name)
    assert bool(breaks(before, after | ({name: facts | change} if change else {}))) == is_break
