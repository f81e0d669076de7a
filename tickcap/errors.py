"""What tickcap raises when it will not guess."""


class TickcapError(ValueError):
    """Input that cannot be used. The message is one line, and names the cause."""

    def _render_traceback_(self) -> list[str]:
        """Jupyter shows this in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class DamageError(TickcapError):
    """A file is cut or corrupt at `offset`, counted in its uncompressed bytes."""

    def __init__(self, name: str, offset: int, cause: str) -> None:
        super().__init__(name, offset, cause)
        self.name, self.offset, self.cause = name, offset, cause

    def __str__(self) -> str:
        return f"{self.name}, offset {self.offset}: {self.cause}"


class NoFeedError(TickcapError):
    """The captures hold no packet of a framing that tickcap knows, or was given."""


class CutError(DamageError):
    """A file ends in the middle of a record, as a capture that was stopped does."""
