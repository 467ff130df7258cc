"""The source of the seat's requests: the launcher's prompt, then the turns that an editor sends.

The seat is the scope in which the peer's owner writes to it directly, through Cotal's launcher or
an editor. Its replies go to the event plane.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from uuid import uuid4

from connector_codex import commands
from connector_codex.commands import split_command
from connector_codex.host.access import AccessRules
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.observers.dashboard import DashboardFeed, OpenEditorRequest
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import (
    AttachedImage,
    Author,
    ByEditor,
    ReplyAddress,
    Request,
    Text,
    clip,
    well_formed,
)
from connector_codex.host.store.database import Clock
from connector_codex.host.store.requests import Requests
from connector_codex.host.store.uploads import Uploads
from mesh import Client, Controls, Turn


@dataclass
class LaunchPrompt:
    """The prompt that the peer was started with. It outlasts a stop for a full disk."""

    prompt: str | None = None
    """The text, or None once the journal has it."""
    show: Callable[[str], None] = print
    """Prints the seat's replies while the event plane is off."""


@dataclass(frozen=True, kw_only=True)
class EditorSource:
    """Admits the seat's requests one at a time, so that none steers another."""

    client: Client
    admission: Admission
    requests: Requests
    uploads: Uploads
    outbox: Outbox
    dashboard: DashboardFeed
    people: AccessRules
    now: Clock

    def left_open(self) -> list[Request]:
        """Return this seat's requests that were open at the last stop. Drop an earlier spawn's."""
        waiting = (job.request for job in self.requests.open_jobs())
        seated = [request for request in waiting if isinstance(request.asker.route, ByEditor)]
        if orphans := [request.asker for request in seated if request.scope != self.dashboard.seat]:
            self.outbox.drop(orphans, "cancelled")
        ours = (request for request in seated if request.scope == self.dashboard.seat)
        return [self.requests.whole(each.key) for each in ours if each.command != commands.Cancel]

    async def run(self, resumed: list[Request], launch: LaunchPrompt) -> None:
        dashboard = self.dashboard
        if any(request.text == launch.prompt for request in resumed):
            # A launcher that restarts the same seat may pass the same prompt again.
            launch.prompt = None
        controls = Controls(
            interrupt=self._interrupt,
            images=True,
            usage=lambda: dashboard.context,
            admits=self.people.admits,
        )
        async with self.client.serving(controls) as turns:
            for request in resumed:
                await dashboard.begin(request.key).over.wait()
            if launch.prompt:
                prompted = self._admit(self._request(launch.prompt, self._launcher))
                launch.prompt = None
                await prompted.over.wait()
            async for turn in turns:
                sender = Author(
                    principal=turn.caller, name=clip(well_formed(turn.caller_name), 128)
                )
                request = self._request(turn.text, sender, self._keep_images(turn))
                turns.started(turn)
                await self._admit(request).over.wait()

    @property
    def _launcher(self) -> Author:
        return Author(principal=self.client.principal, name="owner")

    def _admit(self, request: Request) -> OpenEditorRequest:
        turn = self.dashboard.begin(request.key)
        self.admission.admit(request)
        return turn

    async def _interrupt(self) -> bool:
        if not (turn := self.dashboard.current):
            return False
        self.admission.admit(self._request("/cancel", self._launcher))
        await turn.over.wait()
        return turn.outcome == "cancelled"

    def _keep_images(self, turn: Turn) -> list[AttachedImage]:
        images = []
        for image in turn.images:
            self.uploads.add(turn.caller, upload := uuid4().hex, 0, image.data)
            images.append(AttachedImage(name=image.mime_type, upload=upload, size=len(image.data)))
        return images

    def _request(self, text: str, sender: Author, images: Sequence[AttachedImage] = ()) -> Request:
        seat = self.dashboard.seat
        command, argument = (None, "") if images else split_command(text, self.client.member.name)
        return Request(
            asker=ReplyAddress(key=uuid4().hex, sender=sender, route=ByEditor(id=seat.name)),
            parts=(Text(text=argument if command else text), *images),
            sent_at=None,
            scope=seat,
            command=command,
            size=len(text),
            received_at=self.now(),
        )
