"""What a task's work is, worked out with sets and none of the product's code.

Every line that anyone writes, and every file's name, is used once. So a folder or a commit is a set
of *facts*, its lines and its names, and a change adds some facts and removes others. A rename
removes one name and adds another.
"""

from dataclasses import dataclass, field

from tests.runtime.workspace.desk import sh


def files_in(folder):
    return sorted(path for path in folder.glob("*.txt"))


def facts_in(folder):
    files = files_in(folder)
    return _once([fact for path in files for fact in (path.name, *path.read_text().splitlines())])


def facts_at(repo, commit):
    listing = f"git ls-tree --name-only {commit}; git grep -h '' {commit} || true"
    return _once(sh(repo, listing).splitlines())


def _once(facts):
    """A fact that is there twice gets a second name, which nothing expects."""
    return {f"{fact} again" if fact in facts[:at] else fact for at, fact in enumerate(facts)}


@dataclass
class Ledger:
    """The changes of one task that its base has not taken yet."""

    base: str = ""
    branch: str | None = None
    added: set = field(default_factory=set)
    removed: set = field(default_factory=set)
    written: set = field(default_factory=set)
    """All that the task ever added."""
    taken: set = field(default_factory=set)
    """What the base has committed. From then on it is the project's, to keep or to undo."""
    touched: set = field(default_factory=set)
    """What the operator undid by hand after an `apply`. The next may bring it again, or not."""
    unsure: set = field(default_factory=set)
    """What two people have decided differently, so that either outcome is right."""
    reviews: list = field(default_factory=list)
    """The branch before and after each review that the task has not had to take in yet."""
    was_applied: bool = False

    def record(self, before, after):
        """Note an edit that is part of the task."""
        new, gone = after - before, before - after
        restored = (new & (self.removed | self.taken | self.unsure)) - self.written
        self.unsure |= restored | (new & self.written)
        self.added = (self.added | (new - restored)) - gone
        self.removed = (self.removed | gone) - new
        self.written |= new - restored
        self.taken -= gone

    def take_in_reviews(self):
        for before, after in self.reviews:
            self.record(before, after)
        self.reviews = []

    def base_moved(self, before, after):
        taken = (self.added & after) | (self.removed & (before - after))
        for old, new in self.reviews:
            self.unsure |= ((new - old) & after) | ((old - new) - after)
        if taken:  # The operator has committed the work with their touches, or half of a rename.
            is_half = any(fact.endswith(" again") for fact in after)
            self.unsure |= self.touched | (taken if is_half else set())
        self.taken |= taken
        self.added -= taken
        self.removed -= taken

    def folder_changed(self, before, after):
        self.touched |= (self.added & (before - after)) | (self.removed & (after - before))

    @property
    def undecided(self):
        return self.unsure.union(*(before ^ after for before, after in self.reviews))

    def check(self, what, found, onto, *, excused=frozenset()):
        """The rule: `found` is `onto` with all the task's changes, and nothing else."""
        expected, excused = (onto | self.added) - self.removed, excused | self.undecided
        # If the project has a renamed file under both names, the task may delete either.
        excused |= {fact for fact in onto if fact.endswith(" again")}
        lacks, extra = expected - found - excused, found - expected - excused
        assert not lacks | extra, f"{what} lacks {sorted(lacks)}, has extra {sorted(extra)}"

    def check_kept(self, what, *places):
        """Each of the task's changes is in one of the places."""
        lost = self.added.difference(*places) | self.removed.intersection(*places)
        assert lost <= self.undecided, f"{what} lost the changes to {sorted(lost - self.undecided)}"
