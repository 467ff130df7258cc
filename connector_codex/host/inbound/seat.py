"""The owner's way in: the launcher's prompt, then the turns that an editor sends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from uuid import uuid4

from connector_codex.host.access import People
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.request import (
    Asker,
    BySeat,
    Image,
    Request,
    Sender,
    Text,
    clip,
    well_formed,
)
from connector_codex.host.runs import Runs, SeatTurn
from connector_codex.host.store.database import Clock
from connector_codex.host.store.requests import Requests
from connector_codex.host.store.uploads import Uploads
from connector_codex.protocol import Command, parse_command
from mesh import Client, Controls, Turn


@dataclass
class Launch:
    """What whoever started the process left for the seat. It outlasts a stop for a full disk."""

    prompt: str | None = None
    """Until the journal has it."""
    show: Callable[[str], None] = print
    """Gets the seat's replies while events are off."""


@dataclass(frozen=True, kw_only=True)
class Seat:
    """Admits one request at a time, so that none steers another. The rest wait at the endpoint."""

    client: Client
    admission: Admission
    requests: Requests
    uploads: Uploads
    outbox: Outbox
    runs: Runs
    people: People
    now: Clock

    def left_open(self) -> list[Request]:
        """What this seat had in hand at the last stop. What an earlier spawn had ends here."""
        waiting = (job.request for job in self.requests.open_jobs())
        seated = [request for request in waiting if request.asker.is_seated]
        if orphans := [request.asker for request in seated if request.scope != self.runs.seat]:
            self.outbox.drop(orphans, "cancelled")
        ours = (request for request in seated if request.scope == self.runs.seat)
        return [self.requests.whole(each.key) for each in ours if each.command != Command.CANCEL]

    async def run(self, resumed: list[Request], launch: Launch) -> None:
        runs = self.runs
        if any(request.text == launch.prompt for request in resumed):
            launch.prompt = None  # A launcher that starts the same seat again may pass it again.
        controls = Controls(
            interrupt=self._interrupt,
            images=True,
            usage=lambda: runs.context,
            admits=self.people.admits,
        )
        async with self.client.serving(controls) as turns:
            for request in resumed:
                await runs.begin(request.key).over.wait()
            if launch.prompt:
                prompted = self._admit(self._request(launch.prompt, self._launcher))
                launch.prompt = None
                await prompted.over.wait()
            async for turn in turns:
                sender = Sender(
                    principal=turn.caller, name=clip(well_formed(turn.caller_name), 128)
                )
                request = self._request(turn.text, sender, self._keep_images(turn))
                turns.started(turn)
                await self._admit(request).over.wait()

    @property
    def _launcher(self) -> Sender:
        return Sender(principal=self.client.principal, name="owner")

    def _admit(self, request: Request) -> SeatTurn:
        turn = self.runs.begin(request.key)
        self.admission.admit(request)
        return turn

    async def _interrupt(self) -> bool:
        if not (turn := self.runs.in_hand):
            return False
        self.admission.admit(self._request("/cancel", self._launcher))
        await turn.over.wait()
        return turn.outcome == "cancelled"

    def _keep_images(self, turn: Turn) -> list[Image]:
        images = []
        for image in turn.images:
            self.uploads.add(turn.caller, upload := uuid4().hex, 0, image.data)
            images.append(Image(name=image.mime_type, upload=upload, size=len(image.data)))
        return images

    def _request(self, text: str, sender: Sender, images: Sequence[Image] = ()) -> Request:
        seat = self.runs.seat
        command, argument = (None, "") if images else parse_command(text, self.client.member.name)
        return Request(
            asker=Asker(key=uuid4().hex, sender=sender, route=BySeat(id=seat.name)),
            parts=(Text(text=argument if command else text), *images),
            sent_at=None,
            scope=seat,
            command=command,
            size=len(text),
            received_at=self.now(),
        )
