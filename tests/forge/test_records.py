"""The journal's records of pull requests, in an upgraded journal and over time."""

import sqlite3
from contextlib import closing
from pathlib import Path

from connector_codex.host.store.database import DAY, open_database
from connector_codex.host.store.pruning import JournalPruner
from connector_codex.host.store.pulls import Pull, Pulls
from tests.forge.watcher import ALICE


async def test_an_upgraded_journal_keeps_each_until_90_days_after_its_end(folder):
    with closing(sqlite3.connect(folder / "journal")) as old:
        old.executescript((Path(__file__).parents[1] / "host/journal-format-2.sql").read_text())
        old.execute("PRAGMA user_version=2")
    with open_database(folder / "journal", clock=lambda: 0) as db:
        pulls = Pulls(db, "acme/app")
        fields = {"branch": "codex/a", "base": "main", "head": "", "asked_at": 0}
        pull = Pull(repository="acme/app", followers=(ALICE,), **fields)
        reopened, merged = (pulls.add(pull.but(number=n, state="closed")) for n in (1, 2))
        reopened, merged = (
            pulls.change(reopened, state="open"),
            pulls.change(merged, state="merged"),
        )
        pulls.mark_handled(merged, ["comment-1"])

        await JournalPruner(db).prune(as_of=89 * DAY)
        assert pulls.merged_for(ALICE.scope) == [merged]
        assert Pulls(db, "acme/other").of_scope(merged.scope) is None
        await JournalPruner(db).prune(as_of=91 * DAY)

        assert (pulls.of_branch("codex/a"), pulls.handled(merged)) == ([reopened], set())
