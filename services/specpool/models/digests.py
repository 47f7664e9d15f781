"""Names for facts, which are the same in every process."""

import hashlib
import json


def digest_of(*facts: object) -> str:
    """The SHA-256 of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
