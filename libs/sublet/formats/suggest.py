"""Advice for a misspelt name."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str], otherwise: str, quote: str = "") -> str:
    """The question "did you mean X?", or `otherwise` if no known name is close. `quote` goes around X.

    X is the first of these to exist: the same name in another case or section, the nearest spelling, and a
    longer name that begins with it.
    """
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    name = name.lower()
    close = (
        [it for it in by_lower_case if it.rpartition(".")[2] == name.rpartition(".")[2]]
        or difflib.get_close_matches(name, by_lower_case, n=1)
        or [it for it in by_lower_case if len(name) > 2 and it.startswith(name)]
    )
    return f"did you mean {quote}{by_lower_case[close[0]]}{quote}?" if close else otherwise
