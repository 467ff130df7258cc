"""`prune`: remove old conversations, whether or not the peer is running."""

import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from connector_codex.broker.erasing import open_eraser
from connector_codex.broker.record import running_record, store_path
from connector_codex.broker.server import open_store
from connector_codex.cli.commands.up import find_nats_server
from connector_codex.cli.config.flags import JoinFlags, PruneFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.control import call
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import saved_settings, with_peers_table
from connector_codex.cli.scopes import label
from connector_codex.errors import SetupError
from connector_codex.host.cleanup import Pruned, prune_at_rest
from connector_codex.host.store.status import posts_read_to, read_status
from connector_codex.settings import CodexSettings
from connector_codex.text import counted, one_line


def run(flags: Sources[PruneFlags]) -> ExitCode:
    flags = with_peers_table(flags)
    age = flags.merged.older_than or flags.file.flags(JoinFlags).prune_older_than
    if not age:
        raise SetupError("`prune` needs an age", "Give one, as in --older-than 90d.")
    dry_run = bool(flags.merged.dry_run)
    return run_until_stopped(partial(_prune, saved_settings(flags), age=age, dry_run=dry_run))


async def _prune(settings: CodexSettings, *, age: float, dry_run: bool) -> None:
    status, before = read_status(settings.state_dir), time.time() - age
    if status.running:
        pruned = Pruned(**await call(settings.state_dir, "/prune", before=before, dry_run=dry_run))
    else:
        pruned = await prune_at_rest(settings, before=before, dry_run=dry_run)
    messages = await _erase_messages(settings.state_dir, before=before, dry_run=dry_run)
    labels = {each.scope: label(each) for each in status.scopes}
    removed, keeps = ("Would remove", "Would keep") if dry_run else ("Removed", "Kept")
    lines = [
        *(f"{removed} the thread of {labels.get(each, each)}." for each in pruned.conversations),
    ]
    for scope, ignored in pruned.copies.items():
        also = f", with these ignored files: {', '.join(ignored)}" if ignored else "."
        lines.append(f"{removed} the copy of {labels.get(scope, scope)}{also}")
    if count := pruned.stray_threads:
        lines.append(f"{removed} {counted(count, 'abandoned thread')}.")
    if count := pruned.turns:
        lines.append(f"{removed} the text of {counted(count, 'turn')} from the history.")
    if messages:
        lines.append(f"{removed} {counted(messages, 'message')} from the broker.")
    lines += [
        f"{keeps} the copy of {labels.get(each, each)}. {why}" for each, why in pruned.kept.items()
    ]
    print("\n".join(map(one_line, lines)) or "Nothing is that old.")


async def _erase_messages(state_dir: Path, *, before: float, dry_run: bool) -> int:
    """Erase old messages if the broker is that of `up`, and return how many they were."""
    if not store_path(state_dir).exists():
        return 0
    async with AsyncExitStack() as stack:
        if not (broker := running_record(state_dir)):
            broker = await stack.enter_async_context(open_store(find_nats_server(), state_dir))
        eraser = await stack.enter_async_context(open_eraser(broker.access, state_dir))
        read_to = posts_read_to(state_dir)
        return await eraser.prune(before=before, posts_read_to=read_to, dry_run=dry_run)
