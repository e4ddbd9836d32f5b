"""A saved episode as the report shows it: a conversation, with the branches that an agent took."""

from dataclasses import dataclass, field

from rollout.images.marks import images_in
from rollout.tracking.logs import Row
from rollout.tracking.terminal import message_text


@dataclass
class Line:
    """One message."""

    number: int
    """Its place in the conversation that the model saw, from 1."""
    role: str
    text: str
    images: tuple[str, ...]
    call: Row | None = None
    """If the model drew it here, and it is not only repeated."""
    forks: list[int] = field(default_factory=list)
    """The branches that leave after it."""


@dataclass
class Branch:
    number: int
    parent: "Branch | None" = None
    shared_messages: int = 0
    lines: list[Line] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.shared_messages + len(self.lines)

    @property
    def path(self) -> list[int]:
        numbers, branch = [self.number], self
        while branch.parent:
            numbers.append((branch := branch.parent).number)
        return numbers[::-1]

    def add(self, messages: list[Row]) -> None:
        for message in messages:
            self.lines.append(
                Line(self.length + 1, message["role"], message_text(message), images_in([message]))
            )


def branches_of(row: Row) -> list[Branch]:
    """Each is followed by those that leave it."""
    if "calls" not in row:
        branch, prompt = Branch(1), row["prompt"]
        branch.add(
            [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else prompt or []
        )
        branch.add(row["messages"])
        return [branch]
    branches: list[Branch] = []
    branch_of_call: list[Branch] = []
    for number, call in enumerate(row["calls"], start=1):
        shared = call["shared_messages"]
        parent = None if call["parent"] is None else branch_of_call[call["parent"]]
        if parent and parent.length == shared:
            branch = parent
        else:
            while parent and shared <= parent.shared_messages:
                parent = parent.parent
            branches.append(branch := Branch(len(branches) + 1, parent, shared))
            if parent:
                parent.lines[shared - parent.shared_messages - 1].forks.append(branch.number)
        branch.add(call["messages"])
        branch.lines[-1].call = call | {"number": number}
        branch_of_call.append(branch)
    return sorted(branches, key=lambda branch: branch.path)
