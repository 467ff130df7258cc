"""Pure functions on jobs: which go to Codex next, and which of a turn's answers closes which."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from itertools import accumulate, filterfalse, takewhile

from connector_codex import commands
from connector_codex.app_server import PastTurn
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation.state import Conversation, Job, Jobs, LastAttempt, Running
from connector_codex.host.conversation.transcript import Exchange, TurnTranscript
from connector_codex.host.request import MAX_TEXT
from connector_codex.protocol import MAX_ATTACHED, Outcome

_NO_REPLY = r"[^\w\n]{0,8}_{0,2}(?:(?i:no\\?_reply)|NO[ -]?REPLY)_{0,2}[^\w\n]{0,8}"
_SILENCE = re.compile(rf"\A(?:```\w*\n)?{_NO_REPLY}(?:\n```)?$|^{_NO_REPLY}\Z", re.MULTILINE)
"""Matches NO_REPLY as a first or last line, in whatever punctuation or markup it has."""

_NO_ANSWER = "Codex finished without an answer. Try asking again."
_NOTHING_TO_ADD = "Codex has nothing to add."
_NOT_COMMITTED = "Nothing was committed. Check the work with /diff, and send /commit again."
_COMMITTING = (commands.CommitWork, commands.OpenPullRequest)


def next_input(queue: Jobs) -> Jobs:
    """Return the messages at the front of the queue, as many as fit in one input."""
    messages = tuple(
        takewhile(lambda job: not job.command and job.repair_step is queue[0].repair_step, queue)
    )
    sizes = accumulate(map(_weight, takewhile(_may_share, messages)))
    return messages[: max(1, sum(size <= MAX_TEXT for size in sizes))]


def _may_share(job: Job) -> bool:
    return not (job.goes_alone or job.is_private)


def _weight(job: Job) -> int:
    """Return a job's size in characters. The most that a message may attach fills one input."""
    attached = sum(part.size for part in job.request.attachments) * MAX_TEXT // MAX_ATTACHED
    return job.request.size + len(job.task or "") + attached + 500


def new_work(queue: Jobs) -> Jobs:
    """Return the jobs that would use the model next, leaving out any that are being retried."""
    if (first := queue[0]).command is commands.Compact:
        return () if first.told or first.failures or first.deaths else (first,)
    return tuple(job for job in next_input(queue) if job.batch is None)


def uncertain(queue: Jobs) -> Jobs:
    """Return those of the next jobs that a turn may have answered before a crash."""
    return tuple(job for job in next_input(queue) if job.past is LastAttempt.UNKNOWN)


def batch(state: Conversation, front: Jobs) -> tuple[Conversation, Jobs, do.SaveAttempts]:
    """Take jobs off the queue as one input. The effect must be journalled before Codex gets it."""

    def sent(job: Job) -> Job:
        # A request is not repeated in full, unless the thread that had it no longer does.
        is_lost = job.past in (LastAttempt.HELD, LastAttempt.FAILED) and job.thread != state.thread
        past = LastAttempt.DROPPED if is_lost else job.past
        return replace(job, batch=f"{state.name}-{state.batches}", thread=state.thread, past=past)

    jobs = tuple(map(sent, front))
    state = replace(state, queue=state.queue[len(front) :], batches=state.batches + 1)
    return state, jobs, do.SaveAttempts(with_past(jobs, LastAttempt.UNKNOWN))


def divide_turn(
    running: Running, *, completed: bool, changed_files: bool = False
) -> tuple[list[do.Effect], Jobs, Jobs]:
    """Return a turn's answers, the jobs that it left unanswered, and the steers it missed."""
    exchanges = running.transcript.exchanges(completed=completed)
    answers, rest = answer(running.sent, exchanges, changed_files=changed_files)
    tried, late = split(
        rest,
        lambda job: running.compacts or running.has_read(job) or job.batch == running.sent[0].batch,
    )
    return answers, tried, late


def answer(
    jobs: Jobs, exchanges: Iterable[Exchange], *, changed_files: bool = False
) -> tuple[list[do.Effect], Jobs]:
    """Close each job that one of the exchanges read. Returns the effects and the other jobs."""
    answers: list[do.Effect] = []
    for exchange in exchanges:
        if covered := tuple(job for job in jobs if job.batch in exchange.batches):
            answers += _answer_or_close(covered, _words_for(covered, exchange), changed_files)
            jobs = tuple(job for job in jobs if job.batch not in exchange.batches)
    return answers, jobs


def _words_for(jobs: Jobs, exchange: Exchange) -> tuple[str, ...]:
    """Return the exchange's answer, after any reply to a steer that its sender has yet to get."""
    waiting = {job.batch for job in jobs if not job.takes_early_replies}
    replies = (reply.text for reply in exchange.replies if waiting.intersection(reply.batches))
    return (*(text for text in replies if text not in exchange.words), *exchange.words)


def early_replies(running: Running, before: TurnTranscript) -> list[do.Effect]:
    """Send on the reply to a steer, if the turn has made one since `before`."""
    effects: list[do.Effect] = []
    for reply in running.transcript.current.replies[len(before.current.replies) :]:
        steered = (job for job in running.sent if job.batch in reply.batches)
        if jobs := tuple(job for job in steered if job.takes_early_replies):
            effects.append(do.SendEarlyReply(jobs, reply.text))
    return effects


def _answer_or_close(jobs: Jobs, words: tuple[str, ...], changed_files: bool) -> list[do.Effect]:
    """Close jobs with what the model said. NO_REPLY sends an agent nothing, a person a notice."""
    text = "\n\n".join(filter(None, map(_without_no_reply, words)))
    # A `/commit` or `/pr` that went to the model has committed nothing, whatever the model says.
    commits, others = split(jobs, lambda job: job.request.command in _COMMITTING)
    if text and not others:
        return [do.SendAnswer(commits, text, changed_files, "refused")]
    closings = close(commits, "refused", _NOT_COMMITTED)
    if text:
        return [do.SendAnswer(others, text, changed_files), *closings]
    agents, people = split(others, lambda job: bool(words) and job.request.asker.sender.is_agent)
    content, failed = split(people, lambda job: bool(words) and not job.request.has_schema)
    closings += close(content, "completed", _NOTHING_TO_ADD) + close(failed, "failed", _NO_ANSWER)
    return [*closings, do.CloseSilently(agents)] if agents else closings


def has_an_answer(effects: Iterable[do.Effect]) -> bool:
    return any(isinstance(effect, do.SendAnswer) for effect in effects)


def with_postscript(effects: Iterable[do.Effect], text: str) -> list[do.Effect]:
    """Add our text to each closing, since some clients show nothing else of a request.

    It goes ahead as a notice where there is no text to add it to, or that must fit a schema.
    """
    if not text:
        return [*effects]
    told: list[do.Effect] = []
    for effect in effects:
        match effect:
            case do.SendAnswer(jobs) if any(job.request.has_schema for job in jobs):
                told += [do.Tell(jobs, text), effect]
            case do.CloseSilently(jobs):
                told += [do.Tell(jobs, text), effect]
            case do.SendAnswer() | do.Close():
                told.append(replace(effect, text=f"{effect.text}\n\n[peer] {text}"))
            case _:
                told.append(effect)
    return told


def _without_no_reply(text: str) -> str:
    rest, found = _SILENCE.subn("", text.strip())
    return rest.strip() if found else text


def exchanges_of(turn: PastTurn) -> tuple[Exchange, ...]:
    transcript = reduce(TurnTranscript.add, turn.items, TurnTranscript())
    return transcript.exchanges(completed=turn.status == "completed")


def close(jobs: Jobs, outcome: Outcome, text: str) -> list[do.Effect]:
    return [do.Close(jobs, outcome, text)] if jobs else []


def abandon(jobs: Jobs, why: str, if_new: Outcome, if_begun: Outcome) -> list[do.Effect]:
    """Close jobs that will not be finished, with a warning for those that were begun."""
    begun, new = split(jobs, lambda job: job.batch is not None)
    stopped = do.CloseAbandoned(begun, if_begun, f"{why} The work may be partly done.")
    closings = close(new, if_new, why)
    return [stopped, *closings] if begun else closings


def requeue(state: Conversation, jobs: Jobs) -> Conversation:
    return replace(state, queue=jobs + state.queue)


def without(state: Conversation, jobs: Jobs) -> Conversation:
    keys = {job.request.key for job in jobs}
    return replace(state, queue=tuple(job for job in state.queue if job.request.key not in keys))


def with_past(jobs: Jobs, past: LastAttempt) -> Jobs:
    return tuple(replace(job, past=past) for job in jobs)


def split(jobs: Jobs, test: Callable[[Job], bool]) -> tuple[Jobs, Jobs]:
    return tuple(filter(test, jobs)), tuple(filterfalse(test, jobs))
