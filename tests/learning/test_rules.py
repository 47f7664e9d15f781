"""Which version a request gets, when one is promoted or dropped, and what a target keeps."""

import json
import random
from collections import Counter

import pytest

from specpool.core.learning.lineup import BASE, Lineup
from specpool.core.learning.sample import ANSWER_TOKENS, PROMPT_TOKENS, Sample, gets_versions, teaches
from specpool.core.learning.trial import Evidence, Trial
from specpool.v1.pool_pb2 import RequestSpec
from specpool.worker.learning.folder import VersionFolder

TRYING = Lineup().offering("aa")
PROMOTED = TRYING.promoting()


def decided(lineup, acceptances, seed, requests=700, spread=0.15):
    """The first verdict that changes anything. Each request has an acceptance of its own, round its version's."""
    chance, trial = random.Random(seed), Trial()
    trial.follow(lineup)
    for count in range(requests):
        part = trial.part_for(chance.random())
        own, tested = acceptances[part] + chance.uniform(-spread, spread), chance.randint(5, 200)
        trial.add(Evidence(getattr(lineup, part), round(own * tested), tested))
        if count % 8 == 0 and (verdict := trial.verdict()) != lineup:
            return verdict
    return lineup


@pytest.mark.parametrize("seed", range(5))
def test_a_better_candidate_is_soon_promoted_and_a_worse_one_rejected(seed):
    assert decided(TRYING, {"promoted": 0.6, "candidate": 0.72}, seed, 120) == PROMOTED
    assert decided(TRYING, {"promoted": 0.6, "candidate": 0.48}, seed, 120) == TRYING.without("1-aa")


def test_an_equal_candidate_is_seldom_promoted_though_each_request_has_many_tokens():
    verdicts = Counter(decided(TRYING, {"promoted": 0.6, "candidate": 0.6}, seed, spread=0.35) for seed in range(40))
    assert verdicts[TRYING.without("1-aa")] >= 38


def test_a_promoted_version_is_rolled_back_only_if_it_turns_worse_even_during_a_trial():
    lineup = PROMOTED.offering("bb").promoting()
    assert decided(lineup, {"promoted": 0.7, "previous": 0.68}, 0) == lineup
    back = decided(lineup.offering("cc"), {"promoted": 0.4, "previous": 0.8, "candidate": 0.4}, 0)
    assert (back.promoted, back.candidate, back.previous, back.rejected) == ("1-aa", "", BASE, ("2-bb",))


def test_evidence_for_one_candidate_does_not_count_for_the_next():
    trial = Trial()
    trial.follow(TRYING)
    for _ in range(20):
        trial.add(Evidence(BASE, 10, 100))
    trial.follow(later := TRYING.without("1-aa").offering("bb"))
    for _ in range(20):
        trial.add(Evidence("2-bb", 90, 100))
    assert trial.verdict() == later


@pytest.mark.parametrize(
    ("fields", "served", "kept"),
    [
        ({}, True, True),
        ({"allows_learning": False}, False, False),
        ({"adapter": "sql"}, False, False),
        ({"sampling": {"decoding": "foreal"}}, False, False),
        ({"cache_salt": "mine"}, True, False),
        ({"scores_prompt": True}, True, False),
        ({"sampling": {"logit_bias": {7: 100}}}, True, False),
    ],
)
def test_who_takes_part(fields, served, kept):
    spec = RequestSpec(**{"allows_learning": True} | fields)
    assert (gets_versions(spec), teaches(spec)) == (served, kept)


def test_the_sample_keeps_the_latest_answers_that_fit_and_hands_them_out_in_pieces():
    sample = Sample(10_000)
    for number in range(1, 21):
        sample.add([-1] * 99 + [0] * PROMPT_TOKENS + [number] * 999, 99 + PROMPT_TOKENS)
    assert sample.tokens == 9 * (PROMPT_TOKENS + ANSWER_TOKENS)
    assert [[each.number for each in sample.after(last)] for last in (0, 15, 19, 20)] == [
        [12, 13, 14, 15],
        [16, 17, 18, 19],
        [20],
        [],
    ]
    (last,) = sample.after(19)
    assert (last.prompt_length, last.token_ids) == (PROMPT_TOKENS, [0] * PROMPT_TOKENS + [20] * ANSWER_TOKENS)


def test_a_folder_takes_the_first_of_two_verdicts_and_keeps_only_versions_in_use(tmp_path):
    ours, theirs = VersionFolder(tmp_path, "base"), VersionFolder(tmp_path, "base")
    for _ in range(4):
        ours.staged.mkdir(parents=True)
        assert ours.change(old := ours.read(), trying := old.offering("aa"))
        assert ours.change(trying, trying.promoting())
        assert not theirs.change(trying, trying.without(trying.candidate))
    assert theirs.read().promoted == "4-aa"
    assert sorted(each.name for each in ours.path.iterdir() if each.is_dir()) == ["3-aa", "4-aa"]
    assert ours.path.stat().st_mode & 0o777 == 0o700
    assert VersionFolder(tmp_path, "other").read() == Lineup()
    with ours.lock("trainer"):
        assert theirs.lock("trainer") is None


@pytest.mark.parametrize(
    "change",
    [{"base": "other"}, {"format": 2}, {"lineup": 3}, {"lineup": {"rejected": [], "promoted": "../elsewhere"}}],
)
def test_a_strange_state_is_neither_applied_nor_overwritten(tmp_path, change):
    folder = VersionFolder(tmp_path, "base")
    folder.change(Lineup(), Lineup(offers=1))
    state = folder.path / "state.json"
    state.write_text(text := json.dumps(json.loads(state.read_text()) | change))
    with pytest.raises(ValueError, match="another model or release"):
        folder.change(Lineup(), Lineup(offers=2))
    assert state.read_text() == text
