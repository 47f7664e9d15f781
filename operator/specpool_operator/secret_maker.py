"""The chart's Job that makes a release's Secrets. It never changes a value that exists.

Its arguments are the ServiceAccount that is to own them, and then SECRET/ENTRY for each.
"""

import base64
import secrets
import sys

from specpool.errors import SpecpoolError
from specpool_operator.kube import Json, Kube

# A Secret has its owner's other labels, and so the release's commonLabels.
_NOT_INHERITED = ("helm.sh/chart", *(f"app.kubernetes.io/{name}" for name in ("component", "managed-by", "version")))


def make_secret(kube: Kube, owner: Json, name: str, entry: str) -> bool:
    """Returns whether the entry is new."""
    own = owner["metadata"]
    reference = {"apiVersion": "v1", "kind": "ServiceAccount", "name": own["name"], "uid": own["uid"]}
    # Hexadecimal, so that no command takes a key for a flag.
    data = {entry: base64.b64encode(secrets.token_hex(32).encode()).decode()}
    if not (live := kube.secret(name)):
        labels = {key: value for key, value in own["labels"].items() if key not in _NOT_INHERITED}
        kube.create_secret({"name": name, "labels": labels, "ownerReferences": [reference]}, data)
        return True
    is_missing = entry not in live.get("data", {})
    # The owner of an earlier install is gone, and would take the Secret with it. A Secret that Helm or the user made is
    # never adopted, or a rollback or an uninstall would delete it.
    owners = live["metadata"].get("ownerReferences", [])
    renewed = [
        reference if (each["kind"], each["name"]) == ("ServiceAccount", own["name"]) else each for each in owners
    ]
    if is_missing or renewed != owners:
        kube.patch_secret(live, {"ownerReferences": renewed}, data if is_missing else {})
    return is_missing


def main(account: str, *entries: str) -> None:
    try:
        kube = Kube(None)
        owner = kube.service_account(account)
        for entry in entries:
            print("made" if make_secret(kube, owner, *entry.split("/")) else "kept", entry)
    except SpecpoolError as error:  # Kubernetes runs the Job again
        sys.exit(f"cannot make the release's Secrets: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
