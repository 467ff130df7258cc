"""The private file in which the official launcher hands over a peer's connection."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from pydantic.alias_generators import to_camel

from connector_codex.errors import SetupError

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _CamelCase(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=True, frozen=True)


class UserAuthRecord(_CamelCase):
    owner: _Text
    actor: _Text
    sentinel_creds_path: _Text
    bearer_cmd: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=1)]


class LaunchMaterial(_CamelCase):
    servers: _Text | None = None
    creds: _Text | None = None
    token: _Text | None = None
    control_token: _Text | None = None
    user_auth: UserAuthRecord | None = None
    events_required: Literal[True] | None = None
    prompt: _Text | None = None
    """The first prompt. Our extension puts it here, where other programs cannot read it."""


def read_material(path: Path) -> LaunchMaterial:
    def unusable(why: str) -> SetupError:
        return SetupError(f"The launch material {path} {why}. Spawn the peer again.")

    try:
        if path.stat().st_mode & 0o077:
            raise unusable("is open to other users")
        material = LaunchMaterial.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise unusable(f"cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise unusable("is not UTF-8") from None
    except ValidationError as error:
        # Not the error's own text, which quotes the values.
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise unusable(f"has a bad `{key}`" if key else "is not a JSON object") from None
    if not material.model_dump(exclude_none=True, exclude={"events_required", "prompt"}):
        raise unusable("names no connection")
    return material


def discard_material(path: Path) -> None:
    """Delete the file, and its folder if the launcher made that and it is now empty."""
    folder = path.parent
    with suppress(OSError):
        path.unlink()
        if (
            path.name == "material.json"
            and folder.name.startswith("cotal-launch-")
            and folder.parent.samefile(tempfile.gettempdir())
        ):
            folder.rmdir()
