"""Adding a choice to a control that has been built."""

from typing import Any


def offer(control: Any, label: str, value: Any) -> None:
    """Adds the value to a dropdown or a row of buttons, unless it is there. The selection stays."""
    options = [each if isinstance(each, tuple) else (str(each), each) for each in control.options]
    if all(value != known for _, known in options):
        chosen = control.value
        with control.hold_trait_notifications():
            control.options = [*options, (label, value)]
        control.value = chosen
