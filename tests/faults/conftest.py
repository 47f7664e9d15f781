import pytest

from faults.streams import OPTIONS, PROMPT


@pytest.fixture(scope="session")
def expected(pool):
    return pool.client.generate(PROMPT, **OPTIONS)
