"""Steps that reduce over ranges whose ends are known at run time.

Among the `extents` of a step, a range has that of the axis that it lies in, so it can be read like any other index.
"""

from dataclasses import dataclass

from fuzz.draft import Size, count, listed
from fuzz.irregular_draft import ROWS, WIDTHS, IrregularDraft

LENGTHS = [1, 2, 3, 5, 8, 9, 16, 17, 31, 40, 64, 70, 100, 130, 300, 700]
KINDS = (
    ["pointers"] * 4 + ["lengths", "pairs", "causal"] * 2 + ["offset", "rest", "band", "packed", "searched", "fixed"]
)


@dataclass
class Span:
    name: str
    size: int
    rows: list  # the indices that its ends depend on
    cover: str | None  # NumPy for the places that each row reaches, if that can be told before the program runs


class RangedSteps(IrregularDraft):
    def span(self, extents, size, sticks_out=False, kind=None):
        """A range within `size`, unless it `sticks_out`. The caller must subscript by it, in case its ends are bad."""
        known = self.outer | extents
        row = self.pick([*self.outer, *extents, *list(extents)[-1:] * 2]) if known and self.chance(0.95) else None
        kind = (kind or self.pick(KINDS)) if row else "fixed"
        others = [name for name in extents if name != row and kind in ("lengths", "pairs") and self.chance(0.2)][:1]
        rows = [] if kind == "fixed" else [*others, row]
        start, stop = self.ends(kind, {name: known[name] for name in rows}, size, sticks_out)
        name = self.name("e")
        self.lines.append(f"{name} = ek.index({name!r}, {f'start={start}, ' * (start != 0)}stop={stop})")
        ends, cover = f"({start}, {stop})", None
        if len(rows) == 1 and row[0] == "i" and not (self.outer or self.spoils or "w" in ends or kind == "searched"):
            cover = f"covered(lambda {row}: {ends.replace('ek.', 'np.')}, {known[row]}, {size})"
        extents[name] = size
        return Span(name, size, [name for name in rows if name in extents], cover)

    def ends(self, kind, rows, size, sticks_out):
        margin = -3 if sticks_out else self.pick([0, 0, 1, 2]) if size > 6 else 0
        least, greatest = margin, size - margin if margin >= 0 else size + 3
        at, shape, width = ", ".join(rows), list(rows.values()), self.pick([1, 2, 5, 16, 20])

        def table(shape, least=least, greatest=greatest, ordered=False, absurd=not sticks_out):
            return self.table(shape, least, greatest, ordered, absurd)

        def capped(stop):
            return stop if sticks_out else f"ek.minimum({stop}, {size})"

        if kind == "pointers":
            pointer = table([shape[0] + 1], ordered=True)
            return f"{pointer}[{at}]", f"{pointer}[{at} + 1]"
        if kind == "lengths":
            return 0, f"{table(shape, 0)}[{at}]"
        if kind == "pairs":
            return f"{table(shape)}[{at}]", f"{table(shape)}[{at}]"
        if kind == "offset":
            start = f"{table(shape, least // 2, greatest // 2)}[{at}]"
            return start, f"{start} + {table(shape, 0, greatest // 2)}[{at}].astype('int64')"
        if kind == "searched":
            owners = self.let(f"ek.sort({table([size], 0, shape[0] - 1)})")
            return tuple(f"ek.searchsorted({owners}, {at}, side={side!r})" for side in ("left", "right"))
        if kind == "fixed":
            self.inputs.append(((), "int", "number", 0, greatest))
            stops = [size, size // 2, f"x{len(self.inputs) - 1}", f"{table([])}[()]"]
            return self.pick([0, least, 1]), self.pick(stops)
        fits = repr(shape[0]) == repr(size) or (Size not in map(type, (shape[0], size)) and shape[0] <= size)
        after = f"{at} + {self.pick([1, 1, 0])}"
        if kind == "causal":
            return min(least, 0), after if fits else capped(self.pick([after, f"2 * {after}", f"{at} // 4 * 4 + 4"]))
        if kind == "rest":
            return after, greatest
        if kind == "band":
            start = f"{at} - {width}" if sticks_out else f"ek.maximum({at} - {width}, 0)"
            return start, after if fits and self.chance(0.5) else capped(f"{at} + {self.pick([1, width])}")
        return f"{table(shape, ordered=True)}[{at}]", after if fits else capped(after)

    def along(self, span, extents, before=(), after=()):
        """A read of a new input by `span`, between other indices. It has poison wherever no range goes."""
        names = [*before, span.name, *after]
        name, array = self.private([extents[each] for each in names])
        if span.cover and self.is_float and name == array and self.chance(0.6):
            row, poison = span.rows[0], self.pick(["np.nan", "np.inf", "-np.inf"])
            axes = [names.index(each) for each in (row, span.name) if each in names]
            unread = f"~{span.cover}{'' if row in names else '.any(0)'}"
            self.setup.append(f"np.moveaxis({array}, {axes}, {list(range(len(axes)))})[{unread}] = {poison}")
        return f"{name}[{', '.join(names)}]", 3

    def gathered(self, span, extents, after=()):
        """A read of the rows that a table names, as in a sparse product."""
        height = self.extent(ROWS)
        source = self.input([height, *map(extents.get, after)])
        return f"{source.name}[{', '.join([f'{self.table([span.size], 0, height - 1)}[{span.name}]', *after])}]", 3

    def row_function(self, span, extents):
        """Something that needs a whole row at each step of the range: a sort, a search or a write."""
        width, e = self.pick([2, 3, 5, 9, 60]), span.name
        row, weights = f"{self.input([span.size, width]).name}[{e}]", self.input([width]).name
        kind = self.pick(["sort", "top_k", "search", "write", "write"])
        if kind == "search":
            return self.counted(f"ek.searchsorted(ek.sort({weights}), {row}[0])"), 3
        if kind == "top_k":
            return f"ek.top_k({row}, 2)[0][1]", 3
        if kind == "sort":
            row = f"ek.sort({row})"
        else:
            j = self.index({}, 3)
            place = f"{self.table([span.size, 3], 0, width - 1)}[{e}, {j}]"
            method = self.pick(["set", "add", "max", "min", "multiply"])
            row = f"{row}.at[{place}].{method}({self.input([3]).name}[{j}], over=({j},))"
        return self.tamed(f"ek.sum({row} * {weights}, axis=0).astype({self.dtype!r})"), 3

    def ranged(self):
        """Reduces a product of reads over one or two ranges and some dense indices, in any order that is allowed."""
        extents, tensor = {}, self.operand() if self.tensors and self.chance(0.6) else None
        others = tensor.shape if tensor else ()
        for _ in range(self.pick([1, 1, 1, 1, 2, 0])):
            self.index(extents, self.extent(ROWS, *extents.values(), *others))
        if tensor:
            axis = self.choose(len(others))
            names = [self.index(extents, size) for size in others[:axis]]
            spans = [self.span(extents, others[axis])]
            names += [spans[0].name, *(self.index(extents, size) for size in others[axis + 1 :])]
            value = self.mapped(f"{tensor.name}[{', '.join(names)}]", max(tensor.bound, 2))
        else:
            spans, value = [], None
        while not spans or (len(spans) < 2 and self.chance(0.25)):
            dense = [name for name in extents if name[0] == "i"]
            spans.append(self.span(extents, self.extent(LENGTHS, *extents.values())))
            after = [self.index(extents, self.extent(WIDTHS, *extents.values())) for _ in range(self.choose(2))]
            before = [name for name in dense if self.chance(0.4)]
            if self.chance(0.3):
                read = self.gathered(spans[-1], extents, after)
            else:
                read = self.along(spans[-1], extents, *self.pick([(before, after)] * 3 + [(before + after, ())]))
            value = self.combine(value, read) if value else read
        for _ in range(self.pick([0, 1, 1, 2])):
            value = self.combine(value, self.read_new(extents))
        if self.chance(0.08):
            value = self.combine(value, self.row_function(self.pick(spans), extents))
        if self.chance(0.1):
            value = self.combine(value, (self.counted(self.pick(spans).name), 3))
        self.reduce_all(value, extents, spans)

    def padded_range(self):
        """A range that may start before its axis and end after it."""
        tensor, extents = self.operand(), {}
        axis = self.choose(len(tensor.shape))
        self.index(extents, self.extent(ROWS, *tensor.shape))
        span = self.span(extents, tensor.shape[axis], sticks_out=True)
        names = [span.name if n == axis else self.index(extents, size) for n, size in enumerate(tensor.shape)]
        value = self.read(tensor, names, padded=True)
        if self.chance(0.5):
            value = self.combine(value, self.read(self.input([span.size]), [span.name], padded=True))
        self.reduce_all(value, extents, [span], sticks_out=True)

    def reduce_all(self, value, extents, spans, sticks_out=False):
        """A range comes after its rows in `extents`, and so is reduced no later than they are."""
        kept = [name for name in extents if name[0] == "i" and self.chance(0.75)][:4]
        left, raw = [name for name in extents if name not in kept], None
        while left:
            size = self.pick([1, 1, 2, len(left)])
            group, left = left[-size:], left[:-size]
            terms = count(extents[name] + 6 * sticks_out for name in group)
            if all(name[0] == "i" for name in group):
                value, raw = self.reduce(*value, f"over={listed(group)}", terms), None
                continue
            if self.chance(0.2):  # a statistic of the range, used within it
                value = self.let(value[0]), value[1]
                value = self.combine(value, (self.tamed(self.over_ranges(*value, group, terms)[0][0]), 3))
            value, raw = self.over_ranges(*value, group, terms)
            if self.smooth and left:
                value = self.tamed(f"{value[0]} / {value[1] ** 0.5}"), 1
            if self.chance(0.25):
                value = self.combine(value, self.read_new({name: extents[name] for name in kept}))
        if self.chance(0.3):
            kept.sort(key=lambda _: self.choose(8))
        if raw and self.chance(0.5):
            self.final(self.let(f"ek.tensor({listed(kept)}, {raw[0]})"), raw[1])
        self.define(f"ek.tensor({listed(kept)}, {value[0]})", map(extents.get, kept), value[1])

    def over_ranges(self, text, bound, group, terms):
        """A value that is finite even over an empty range. Then the plain reduction, and whether that is real."""
        names = ["mean", "logsumexp", "var"] * 2 + ["std"] * (not self.differentiates)
        if not self.smooth:
            names = ["max", "min"] * 2 + ["any", "all", "prod"] + ["argmax", "argmin"] * (len(group) == 1)
        name, options = self.pick(["sum"] * 6 + names), ""
        text = {"any": f"{text} > 2", "all": f"{text} != 1", "prod": f"ek.clip({text}, -1, 1)"}.get(name, text)
        if name == "sum" and not self.smooth and bound * terms > 1 << 19:
            text, bound = self.tamed(text), 3
        if name in ("max", "min") and self.chance(0.3):
            options = f", initial={self.pick([0, 1, -2])}"
        raw = self.let(f"ek.{name}({text}, over={listed(group)}{options})")
        if name in ("sum", "prod", "any", "all"):
            value = f"{raw}.astype({self.dtype!r})", bound * terms if name == "sum" else 1
        elif name in ("max", "min"):
            value = f"ek.clip({raw}, -99, 99)", 99
        elif name.startswith("arg"):
            value = self.counted(raw), 3
        else:
            value = f"ek.where(ek.sum(1, over={listed(group)}) > 0, {raw}, 0)", max(bound + 14, bound**2)
        return value, (raw, name not in ("any", "all", "argmax", "argmin"))

    def sparse_product(self):
        """Compressed rows times a dense matrix, with enough entries for the gradient's scatter to be a long one."""
        extents = {}
        i = self.index(extents, self.extent(ROWS[6:]))
        span = self.span(extents, self.pick([130, 300, 700]), kind="pointers")
        columns = [self.index(extents, self.pick(WIDTHS[:8])) for _ in range(self.chance(0.8))]
        rows = self.gathered(span, extents, columns) if self.chance(0.7) else self.along(span, extents, (), columns)
        text = f"ek.sum({self.along(span, extents)[0]} * {rows[0]}, over=({span.name},)).astype({self.dtype!r})"
        self.define(f"ek.tensor({listed([i, *columns])}, {text})", map(extents.get, [i, *columns]), 9 * span.size)

    def attention(self):
        """A dot product at each step of a range, weights made of those, and a weighted sum."""
        extents = {}
        heads = [self.index(extents, self.pick([1, 2, 3])) for _ in range(self.chance(0.35))]
        rows = self.extent(ROWS, *extents.values(), 30)
        i = self.index(extents, rows)
        span = self.span(extents, rows if self.chance(0.6) else self.extent(LENGTHS, *extents.values()))
        e, (d, f) = span.name, (self.index(extents, self.pick(WIDTHS)) for _ in "df")
        query, array = self.private([extents[name] for name in (*heads, i, d)])
        if span.cover and span.rows == [i] and self.is_float and query == array and self.chance(0.5):
            self.setup.append(f"{array}[..., ~{span.cover}.any(1), :] = np.nan")
        is_graph = self.chance(0.2)
        keys, values = (
            self.gathered(span, extents, [*heads, last])[0] if is_graph else self.along(span, extents, heads, [last])[0]
            for last in (d, f)
        )
        score = f"ek.sum({query}[{', '.join([*heads, i, d])}] * {keys}, over=({d},)).astype({self.dtype!r})"
        if self.chance(0.2):
            score += f" + {self.along(span, extents, [i])[0]}"
        s, over, kept = self.let(score), f"over=({e},)", [*heads, i, f]
        if self.smooth:
            p = self.let(f"ek.exp({s} - ek.{self.pick(['max', 'logsumexp'])}({s}, {over}))")
            options = [f"ek.sum({p} / ek.sum({p}, {over}) * {values}, {over})"]
            options += [f"ek.sum({p} * {values}, {over}) / ek.maximum(ek.sum({p}, {over}), 0.5)"]
            options += [f"ek.sum(ek.exp({s} - ek.logsumexp({s}, {over})) * {values}, {over})"] * 2
            text, bound = self.pick(options), 1
        else:
            weight = self.pick([s, f"ek.maximum({s}, 0)", f"ek.clip({s} - ek.max({s}, {over}), -9, 9)"])
            text, bound = f"ek.sum({weight} * {values}, {over}).astype({self.dtype!r})", 1 << 19
        if self.chance(0.25):
            statistic = f"ek.{'logsumexp' if self.smooth else 'max'}({s}, {over})"
            self.final(self.let(f"ek.tensor({listed(kept[:-1])}, {statistic})"))
        self.final(result := self.let(f"ek.tensor({listed(kept)}, {text})"))
        self.define(result, map(extents.get, kept), bound)
