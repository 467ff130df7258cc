"""Sends a scope's answers, each with the files that it links.

Reading files takes time, so an answer with links waits its turn on the scope's worker. That puts it
ahead of whatever could change the files next. Its requests stay open meanwhile, so after a crash
the answer is read from Codex's thread again, and so are its files. Once the outbox has the answer,
the journal has their bytes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import unquote

import structlog

from connector_codex.errors import SetupError
from connector_codex.host.conversation.effects import SendAnswer
from connector_codex.host.conversation.state import askers_of
from connector_codex.host.outbound.outbox import Outbox
from connector_codex.host.redaction import with_relative_links
from connector_codex.host.request import FileContent, clip, well_formed
from connector_codex.host.scopes.thread import ScopeThread
from connector_codex.host.scopes.worker import Worker
from connector_codex.protocol import ATTACHMENT_LIMIT, MAX_ATTACHED, MAX_ATTACHMENTS, Summary
from connector_codex.runtime.workspace import IsAFolder, NotRead, Workspace
from connector_codex.text import shortened

log = structlog.get_logger()

MAX_LOOKED_FOR = 3 * MAX_ATTACHMENTS
"""The most links of one answer that are looked for in the sandbox."""
MAX_PARSED = 200_000
"""The most characters of an answer that are searched for links, which holds up the event loop."""

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+-]*:(?!\d+(?:[:-]\d+)?$)|//")
_PLACE = re.compile(r"(?::(\d+)(?:[:-]\d+)?|#L(\d+)[\w-]*|#[^/]*)$")


@dataclass(frozen=True)
class Link:
    path: str
    cites_a_line: bool = False
    """Whether the link points into the file, as models do for each piece of code they mention."""


def links_in(answer: str) -> list[Link]:
    """Return the files that an answer's Markdown links name. Those that cite a line come last."""
    if "](" not in answer and "]:" not in answer:
        return []
    from markdown_it import MarkdownIt  # It is slow to load, so a start does not wait for it.

    class AnyLinks(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            """Accept `file:` links, which the library drops for a browser's sake."""
            return True

    parser, links = AnyLinks(), dict[str, Link]()
    for block in parser.parse(answer[:MAX_PARSED]):
        for token in block.children or ():
            target = str(token.attrs.get("href") or token.attrs.get("src") or "")
            target = re.sub(r"^(?:file://(?:localhost)?|sandbox:)", "", target)
            place = _PLACE.search(target)
            path = unquote(target[: place.start()] if place else target).removeprefix("./")
            line = place and (place[1] or place[2])
            is_known = path in links and not links[path].cites_a_line
            if path and not (is_known or _URL.match(target)):
                links[path] = Link(path, cites_a_line=line not in (None, "1"))
    return sorted(links.values(), key=lambda link: link.cites_a_line)


@dataclass
class _LinkedFiles:
    files: list[FileContent] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The files that could not be sent, each with the reason."""

    async def add(self, link: Link, workspace: Workspace, *, is_too_many: bool) -> None:
        room = MAX_ATTACHED - sum(len(each.content) for each in self.files)
        reason = f"a message takes at most {ATTACHMENT_LIMIT}"
        if len(self.files) < MAX_ATTACHMENTS and not is_too_many:
            try:
                content = await workspace.read_file(link.path, limit=room + 1)
            except IsAFolder:
                return
            except NotRead as error:
                reason = str(error)
            except (SetupError, OSError) as error:
                log.warning("file.not_read", cause=str(error))
                reason = "it could not be read"
            else:
                if len(content) <= room:
                    self.files.append(FileContent(link.path, content))
                    return
        if not link.cites_a_line:
            self.left_out.append(f"{clip(link.path, 200)} ({reason})")


class AnswerSender:
    """Closes one scope's requests with the model's answers, in order."""

    def __init__(self, thread: ScopeThread, worker: Worker, outbox: Outbox) -> None:
        self._thread = thread
        self._worker = worker
        self._outbox = outbox
        self._waiting = 0

    def send(self, answer: SendAnswer, summary: Summary | None) -> None:
        workspace = self._thread.workspace
        text = with_relative_links(answer.text, workspace.cwd)
        carries_files = any(asker.route.carries_files for asker in askers_of(answer.jobs))
        links = links_in(text) if carries_files else []
        if links and not workspace.has_copy:  # No copy is made only to send code that is cited.
            links = [link for link in links if not link.cites_a_line]
        if links or self._waiting:
            self._waiting += 1
            self._worker.submit(None, partial(self._read_then_close, answer, text, summary, links))
        else:
            self._close(answer, text, summary, ())

    async def _read_then_close(
        self, answer: SendAnswer, text: str, summary: Summary | None, links: Sequence[Link]
    ) -> None:
        linked = _LinkedFiles()
        try:
            for number, link in enumerate(links):
                await linked.add(link, self._thread.workspace, is_too_many=number >= MAX_LOOKED_FOR)
        except Exception:  # Nothing else would ever close these requests.
            log.exception("scope.fault")
            linked.left_out.append("the other files (a fault in this peer, which its log shows)")
        self._waiting -= 1
        askers = askers_of(answer.jobs)
        if linked.left_out:
            notice = well_formed(f"Not sent: {'; '.join(shortened(linked.left_out, 10))}.")
            self._outbox.remark([each for each in askers if each.files], "notice", notice)
        read = {each.path for each in linked.files}
        missed = [link.path for link in links if link.path in read and not link.cites_a_line]
        has_schema = any(job.request.has_schema for job in answer.jobs)
        if missed and not (has_schema or all(asker.files for asker in askers)):
            text += (
                f"\n\n[peer] Your client cannot receive the linked files: {', '.join(missed)}. "
                "In this conversation, `/get PATH` in `cotal-codex chat` fetches one."
            )
        self._close(answer, text, summary, linked.files)

    def _close(
        self, answer: SendAnswer, text: str, summary: Summary | None, files: Sequence[FileContent]
    ) -> None:
        self._outbox.answer(
            askers_of(answer.jobs),
            text,
            answer.outcome,
            changed_files=answer.changed_files,
            summary=summary,
            files=files,
        )
