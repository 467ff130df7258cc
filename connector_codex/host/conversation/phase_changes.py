"""The two changes of phase that every transition is made of."""

from dataclasses import replace

from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import queue as q
from connector_codex.host.conversation.state import Conversation, Idle, Phase, Waiting

Transition = tuple[Conversation, list[do.Effect]]


def enter(state: Conversation, phase: Phase) -> Conversation:
    """Change phase and take a new ticket, which makes every outstanding result stale."""
    return replace(state, phase=phase, ticket=state.ticket + 1)


def go_to_next_job(state: Conversation, *effects: do.Effect) -> Transition:
    """Let go of Codex, and ask for it again if there is more to do. Other scopes go first."""
    state = enter(state, Waiting() if state.queue else Idle())
    if not state.queue:
        return state, [*effects, do.ReleaseSlot(), do.SetAlarm(state.ticket, state.timing.unload)]
    needs = bool(q.next_input(state.queue)), bool(q.new_work(state.queue))
    alarm = do.SetAlarm(state.ticket, state.timing.slot_notice)
    return state, [*effects, do.ReleaseSlot(), alarm, do.AcquireSlot(state.ticket, *needs)]
