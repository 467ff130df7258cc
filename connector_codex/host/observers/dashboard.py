"""Shows the peer's work on the event plane, which Cotal's dashboard and editors read.

The whole space can read the plane, and scopes are private. So only the seat's runs carry text. Each
lasts from its request's arrival to its outcome, through any retries. Any other turn shows
afterwards as an outline, which says what kinds of tool it used and no more.

An editor takes any run that it sees for part of its own turn. So outlines are held back while the
seat has a turn, and for a moment after.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import anyio

from connector_codex import app_server as codex
from connector_codex.host.request import Reply, ReplyAddress, ScopeId, digest
from connector_codex.protocol import Outcome
from connector_codex.system.tasks import Signal
from mesh import ContextUse, Ending, EventPlane, Run

MAX_OUTLINES = 100
"""The most outlines that are held back. Beyond that the oldest are dropped."""
MAX_CALLS = 100
"""The most tool calls in an outline, so that it fits in one frame."""

_OUTLINES = "mesh"
"""The name of the event plane's thread that has all the outlines."""
_SHOWN_BY_NAME = {"cotal_send", "cotal_dm", "cotal_ask", "cotal_anycast"}
_ENDINGS: dict[Outcome, Ending] = {
    "completed": "success",
    "cancelled": "interrupt",
    "failed": "error",
    "refused": "error",
}
_IN_A_COPY = (
    "The changes are in this conversation's own copy of the project. /diff shows them, /commit "
    "puts them on a branch, and `cotal-codex apply` puts them in your folder."
)


@dataclass
class OpenEditorRequest:
    """The seat's open request, and the run that shows it."""

    key: str
    run: Run | None
    calls: dict[str, str] = field(default_factory=dict)
    """The run's id for each of Codex's actions."""
    said: list[str] = field(default_factory=list)
    outcome: Outcome | None = None
    over: anyio.Event = field(default_factory=anyio.Event)


@dataclass
class _Outline:
    """A private turn as the plane may show it. Both dicts are keyed by Codex's id for an action."""

    tools: dict[str, str] = field(default_factory=dict)
    succeeded: dict[str, bool] = field(default_factory=dict)
    """Whether each action that has ended succeeded."""
    ending: Ending = "unstated"

    def draw(self, run: Run) -> None:
        for action, tool in self.tools.items():
            call = run.call(tool)
            if action in self.succeeded:
                run.result(call, failed=not self.succeeded[action])
        run.end(self.ending)


class DashboardFeed:
    """Observes turns and publishes them as runs. With no plane, `show` gets the seat's replies."""

    def __init__(
        self,
        plane: EventPlane | None,
        seat: ScopeId,
        show: Callable[[str], None],
        changes: Signal,
        *,
        for_the_plane: Callable[[str], str],
        rest: float,
    ) -> None:
        self.seat = seat
        self.current: OpenEditorRequest | None = None
        self.context: ContextUse | None = None
        self._plane = plane
        self._show = show
        self._for_the_plane = for_the_plane
        self._changes = changes
        self._rest = rest
        self._rests_until = 0.0
        self._running: dict[ScopeId, _Outline] = {}
        self._held: deque[_Outline] = deque(maxlen=MAX_OUTLINES)

    @property
    def quiet_left(self) -> float:
        """The seconds for which no work may show, lest an editor take it for part of its turn."""
        return 0 if self.current else max(0, self._rests_until - anyio.current_time())

    def begin(self, key: str) -> OpenEditorRequest:
        thread = f"seat-{digest(self.seat.name)[:16]}"
        self.current = OpenEditorRequest(
            key, self._plane.start(thread, "human") if self._plane else None
        )
        self._changes.fire()
        return self.current

    def observe(self, scope: ScopeId, askers: Sequence[ReplyAddress], event: codex.Event) -> None:
        if scope != self.seat:
            self._outline(scope, event)
        elif isinstance(event, codex.TokenUsage) and event.window:
            self.context = ContextUse(event.last, event.window)
        elif (turn := self.current) and turn.run and any(each.key == turn.key for each in askers):
            self._follow(turn, turn.run, event)

    async def deliver(self, reply: Reply) -> None:
        """Show a reply to the seat, and wait until the broker has it. Drop an earlier spawn's."""
        if all(asker.route.id != self.seat.name for asker in reply.askers):
            return
        has_words, turn = reply.outcome != "cancelled", self.current
        # This reply was left unsent when the peer last stopped, so it needs a run.
        if not turn and has_words and reply.closes:
            turn = self.begin(reply.closes[0])
        if turn and has_words:
            self._say(turn, reply)
        if turn and reply.outcome and turn.key in reply.closes:
            await self._end(turn, reply.outcome)

    async def show_outlines(self) -> None:
        while self._plane:
            await self._changes.until(lambda: self._held and not self.current)
            if self.quiet_left:
                await anyio.sleep(self.quiet_left)
            else:
                self._held.popleft().draw(self._plane.start(_OUTLINES, "channel"))
                await self._plane.flush()

    def _say(self, turn: OpenEditorRequest, reply: Reply) -> None:
        remarks = [_IN_A_COPY] if reply.changed_files else []
        if not (turn.run and self._plane and self._plane.is_on):
            self._show("\n\n".join([reply.text, *remarks]))
            return
        # An answer has been shown as it came, unless it was found after a crash.
        words = self._for_the_plane(reply.text) if reply.type == "answer" else reply.text
        is_shown = reply.type == "answer" and words.rstrip().endswith(tuple(turn.said))
        if not is_shown:
            turn.run.say(words)
        for text in remarks:
            turn.run.say(text)

    async def _end(self, turn: OpenEditorRequest, outcome: Outcome) -> None:
        if turn.run and self._plane:
            turn.run.end(_ENDINGS[outcome])
            self._rests_until = anyio.current_time() + self._rest
        self.current, turn.outcome = None, outcome
        self._changes.fire()
        if self._plane:
            await self._plane.flush()
        turn.over.set()

    def _outline(self, scope: ScopeId, event: codex.Event) -> None:
        match event, self._running.get(scope):
            case codex.TurnStarted(), _ if self._plane:
                self._running[scope] = _Outline()
            case codex.ItemStarted(item=codex.Action() as action), _Outline(tools):
                if len(tools) < MAX_CALLS:
                    tools[action.id] = _kind_of(action)
            case codex.ItemCompleted(item=codex.Action() as action), _Outline(tools, succeeded):
                if action.id in tools:
                    succeeded[action.id] = action.succeeded
            case codex.TurnCompleted(status=status), _Outline() as outline:
                # Never an error, which would fail whatever an editor is waiting for.
                outline.ending = "success" if status == "completed" else "unstated"
                self._held.append(self._running.pop(scope))
                self._changes.fire()

    def _follow(self, turn: OpenEditorRequest, run: Run, event: codex.Event) -> None:
        match event:
            case codex.ItemStarted(item=codex.ToolUse(name=name) as action):
                turn.calls[action.id] = run.call(name)
            case codex.ItemStarted(item=codex.Action() as action):
                turn.calls[action.id] = run.call(_kind_of(action))
            case codex.ItemCompleted(item=codex.Action() as action) if action.id in turn.calls:
                run.result(turn.calls.pop(action.id), failed=not action.succeeded)
            case codex.ItemCompleted(item=codex.AgentMessage(text)) if text.strip():
                run.say(words := self._for_the_plane(text))
                turn.said.append(words.strip())


def _kind_of(action: codex.Action) -> str:
    """Return a name for the action that reveals nothing. The dashboard knows Bash and Edit."""
    match action:
        case codex.CommandRun():
            return "Bash"
        case codex.FileChange():
            return "Edit"
        case codex.ToolUse("ours", name) if name in _SHOWN_BY_NAME:
            return name
    return "Tool"
