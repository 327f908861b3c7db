"""A compiled op as HTML, in the notebook's own colours."""

from html import escape

from einkern.jit.compiled import Compiled


def as_html(compiled: Compiled) -> str:
    """The paragraphs of `explain()`, each under its first line, then the generated code, folded."""
    (title, _, summary), *kernels = (paragraph.partition("\n") for paragraph in compiled.explain().split("\n\n"))
    parts = [f"<p><strong><code>{escape(title)}</code></strong><br>{escape(summary).replace(chr(10), '<br>')}</p>"]
    parts += [_section(heading, notes, is_open=len(kernels) <= 8) for heading, _, notes in kernels]
    parts.append(_section(f"generated code, {len(compiled.source.splitlines()):,} lines", compiled.source))
    return f"<div>{''.join(parts)}</div>"


def _section(heading: str, text: str, is_open: bool = False) -> str:
    body = f'<pre style="max-height: 30em; overflow: auto">{escape(text)}</pre>'
    start = '<details open="">' if is_open else "<details>"
    return f"{start}<summary>{escape(heading)}</summary>{body}</details>"
