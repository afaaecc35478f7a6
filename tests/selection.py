"""Lets a fixture that trains many pairs at once train only those that the selected tests look at."""

import pytest


def selected_cases(request, cases):
    """The cases that a selected test of this fixture has as a parameter, or names in `pytest.mark.cases`."""
    wanted = set()
    for item in request.session.items:
        if item.module is request.module and request.fixturename in item.fixturenames:
            parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
            wanted |= {value for value in parameters if isinstance(value, str)}
            wanted |= {name for mark in item.iter_markers("cases") for name in mark.args}
    return {name: case for name, case in cases.items() if name in wanted}


cases = pytest.mark.cases
