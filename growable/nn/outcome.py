"""The result that every public edit function returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from growable.surgery.edits import Edit


@dataclass(frozen=True)
class Outcome:
    """The result of an edit.

    Attributes:
        edits: Each change that was made, with its `kind`, `description`, `layer` and `exact`.
        change: The norm of the output's change on the sample inputs, divided by the norm of the output.
    """

    edits: list[Edit]
    change: float = 0.0
    _convert_state: Callable[[Any], Any] = field(default=lambda state: state, repr=False)

    @property
    def exact(self) -> bool:
        """Whether every edit preserves the function."""
        return all(edit.exact for edit in self.edits)

    def carry(self, state: Any) -> Any:
        """Convert a recurrent state from before the edit, for use after it.

        Args:
            state: The edited module's `h`, or `(h, c)`.

        Returns:
            The state in the same form, with the new nodes.

        Raises:
            Refused: If the shape of `state` does not fit the module as it was before the edit.
        """
        return self._convert_state(state)

    def __str__(self) -> str:
        effect = "the output stayed as it was" if self.exact else f"the output moved by {self.change:.2%}"
        return f"{'; '.join(edit.description for edit in self.edits) or 'nothing to change'}: {effect}"
