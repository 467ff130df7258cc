"""What comes with a request's text: images and a schema for the model, files for the sandbox."""

import json
import re
from dataclasses import dataclass

from connector_codex.app_server import Json, Picture
from connector_codex.host.conversation.state import Job, Jobs, Past
from connector_codex.host.request import File, Image, Schema
from connector_codex.host.scopes.prompt import aside, label
from connector_codex.host.store.requests import Requests
from connector_codex.host.store.uploads import Uploads
from connector_codex.runtime import Workspace

_IN_THE_THREAD = (Past.HELD, Past.FAILED)
_SUFFIX = re.compile(r"(\.tar)?\.[A-Za-z0-9]{1,10}\Z")


@dataclass(frozen=True)
class Shown:
    preface: str
    """What the model reads of them, ahead of the messages."""
    images: list[Picture]


@dataclass(frozen=True)
class Attachments:
    uploads: Uploads
    requests: Requests

    async def show(self, jobs: Jobs, workspace: Workspace) -> Shown:
        lines, images = [], []
        for job in (job for job in jobs if job.past not in _IN_THE_THREAD):
            who = label(job.request.asker.sender.name)
            for part in job.request.attachments:
                if isinstance(part, Image):
                    images.append(self._picture(part))
                    where = f"image {len(images)} of this input"
                else:
                    pieces = self.uploads.read(part.upload)
                    where = f"the file {await workspace.take_in(_own_name(part), b''.join(pieces))}"
                name = json.dumps(part.name, ensure_ascii=False)
                lines.append(aside(f"{who} attached {name} ({part.size:,} bytes). It is {where}"))
        return Shown("".join(f"{line}\n\n" for line in lines), images)

    def schema_of(self, job: Job) -> Json | None:
        parts = self.requests.whole(job.request.key).parts if job.request.has_schema else ()
        return next((json.loads(part.source) for part in parts if isinstance(part, Schema)), None)

    def _picture(self, image: Image) -> Picture:
        media_type = self.uploads.image_type(image.upload)
        assert media_type, "admission refuses an image that is none"
        return Picture(media_type, self.uploads.read(image.upload))


def _own_name(file: File) -> str:
    """Of the sender's name only a plain suffix is kept, since tools go by it."""
    suffix = _SUFFIX.search(file.name)
    return f"attached-{file.upload[:12]}{suffix[0] if suffix else ''}"
