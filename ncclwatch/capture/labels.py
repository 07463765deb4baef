"""The user's own words for where the job is, such as a step number. Nothing here imports torch."""

import time
from numbers import Number

from ncclwatch.capture import state
from ncclwatch.capture.guard import safely
from ncclwatch.trace.notes import Note

CHANGES_KEPT = 1024
LONGEST_VALUE = 60


class LabelScope:
    """Sets the labels at once. As a context manager, it puts back their earlier values."""

    def __init__(self, labels: dict[str, object]) -> None:
        self.earlier: dict[str, object] = {name: state.labels.get(name) for name in labels}
        safely(_set, labels)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an exception they stay, to tell where it was raised.
        if error_type is None:
            safely(_set, self.earlier)


def write_labels() -> None:
    if state.session is not None and state.recorder is not None:
        journal, note_id = state.session.journal, next(state.session.label_ids)
        journal.release(Note.LABELS, note_id - CHANGES_KEPT)
        journal.keep(Note.LABELS, note_id, {"at": time.time(), "labels": state.labels})


def _set(labels: dict[str, object]) -> None:
    merged = {**state.labels, **labels}
    state.labels = {name: _text(value) for name, value in merged.items() if value is not None}
    write_labels()


def _text(value: object) -> str:
    # Printing a tensor would wait for its device, and store its values.
    plain = isinstance(value, (str, Number))
    return str(value)[:LONGEST_VALUE] if plain else f"<{type(value).__name__}>"
