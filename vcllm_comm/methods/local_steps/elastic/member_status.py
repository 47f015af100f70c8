"""The status that each machine publishes through the coordinator, and the priority among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from .sync_log import StateVersion


@dataclass(frozen=True)
class MemberStatus:
    id: str
    name: str
    store: list[Any]
    """The host and port at which groups can meet on this machine."""
    settings_digest: int
    settings: dict[str, Any] | None = None
    """Shown only while some machine has others, so that it can name the difference."""
    run: str = ""
    syncs: int = 0
    checksum: int = 0
    generation: int = 0
    """The number of the latest group that it entered."""
    is_in_group: bool = False
    has_been_in_group: bool = False
    was_loaded: bool = False
    is_ready: bool = False
    """Whether it is close enough to the run to be waited for."""
    invites: list[str] = field(default_factory=list)
    """The members of the group that it is forming."""
    asks: list[str] = field(default_factory=list)
    """The machine from which it wants to catch up, and a number for that call."""

    @classmethod
    def from_message(cls, note: dict[str, Any]) -> Self:
        """Another release's card may have more fields. Its settings then show that it differs."""
        return cls(**{each.name: note[each.name] for each in fields(cls) if each.name in note})

    @property
    def version(self) -> StateVersion:
        return StateVersion(self.run, self.syncs, self.checksum)

    @property
    def priority(self) -> tuple[Any, ...]:
        """The machine with the highest priority has the run's weights.

        Trained weights go before loaded ones, and those before blank ones. Then an older run goes
        before a newer one, which a machine may have started while it was alone.
        """
        is_loaded = self.was_loaded and not self.has_been_in_group
        age = [-ord(letter) for letter in self.run]
        progress = self.is_in_group, self.syncs, self.generation
        return self.has_been_in_group, self.syncs > 0, is_loaded, age, *progress, self.id


def best_of(cards: Sequence[MemberStatus]) -> MemberStatus:
    return max(cards, key=lambda card: card.priority)


def names_of(cards: Sequence[MemberStatus]) -> str:
    return ", ".join(card.name for card in cards)
