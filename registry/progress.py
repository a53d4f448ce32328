"""How a long job tells whoever is watching."""


class Progress:
    """This one keeps quiet."""

    def stage(self, name: str, steps: int) -> None:
        pass

    def step(self, note: str = "") -> None:
        """One step is done. A note is worth keeping on the screen."""
