"""Reads a JSON file that has a `format` and a `version`."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from specpool.errors import StartupError

Content = TypeVar("Content", bound=BaseModel)


def read_stored(path: Path, shape: type[Content], newest: int, kind: str) -> Content:
    try:
        content = json.loads(path.read_bytes())
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > newest:
            raise StartupError(f"{path} is a version {version} {kind}, and this release reads up to {newest}")
        return shape.model_validate(content)
    except OSError as error:
        raise StartupError(f"cannot read the {kind} {path}: {error.strerror}") from error
    except ValidationError as error:
        problem = next((each for each in error.errors() if each["loc"] == ("format",)), error.errors()[0])
        where = ".".join(map(str, problem["loc"])) or "the file"
        raise StartupError(f"{path} is not a valid {kind}: {where}: {problem['msg']}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
