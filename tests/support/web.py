"""HTTP, as clients use it."""

import json
import urllib.error
import urllib.request

import openai
from prometheus_client.parser import text_string_to_metric_families


def openai_client(pool, api_key="none", **options):
    return openai.OpenAI(base_url=f"{pool.url}/v1", api_key=api_key, max_retries=0, **options)


def fetch(url, body=None, headers=None, **options):
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers or {}), **options) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.status, error.read().decode()


def metrics(address):
    """By name without `specpool_`, summed over labels; and by NAME:VALUE for each label's value."""
    found = {}
    for family in text_string_to_metric_families(fetch(f"http://{address.removeprefix('http://')}/metrics")[1]):
        for sample in family.samples:
            name = sample.name.removeprefix("specpool_")
            for key in (name, *(f"{name}:{value}" for value in sample.labels.values())):
                found[key] = found.get(key, 0) + sample.value
    return found
