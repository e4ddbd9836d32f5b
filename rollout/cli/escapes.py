"""Tells the backslashes and dollar signs of LaTeX from those of escapes and interpolations."""

import re

# Any word may follow a line break or a tab, so only these known commands are not \n or \t.
_N_AND_T_COMMANDS = (
    "nabla natural ne nearrow neg neq newcommand newline newpage nexists ngeq? ngtr nleq? nless nmid "
    "noindent nolimits nonumber norm normalsize not notag notin nparallel nsim nsubseteq nu nwarrow "
    "tag tanh? tau tbinom text[a-z]* tfrac therefore theta thickapprox thinspace tilde times tiny title "
    "to top triangle[a-z]* tt"
)
LATEX_COMMAND = re.compile(
    rf"\\(?:(?!ne[.)])(?:{'|'.join(_N_AND_T_COMMANDS.split())})(?![A-Za-z])|[abefrvLNP][A-Za-z]+)"
)
"""One that starts like an escape, as \\boxed starts like a backspace."""
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_REFERENCE = re.compile(r"\s*(?:\.|\[|\$\{|[A-Za-z_][\w.\[\]-]+\s*(?:[:}]|\$\{|\Z)|[a-z_]{2,}\.[a-z])")


def escape_latex_dollars(text: str) -> str:
    """Keeps ${ as text unless a setting or a resolver follows it, or it is escaped already."""

    def escape(opening: re.Match[str]) -> str:
        is_escaped = len(opening[1]) % 2 == 1
        return opening[0] if is_escaped or _REFERENCE.match(text, opening.end()) else _escaped(opening)

    return _OPENING.sub(escape, text)


def escape_all_dollars(text: str) -> str:
    return _OPENING.sub(_escaped, text)


def _escaped(opening: re.Match[str]) -> str:
    return opening[1] * 2 + r"\${"
