"""Looks in Hopper's machine code for two faults of ptxas, which the PTX cannot show.

1. It gives the registers of an operand that a loop keeps to another operand of the same shape.
2. Before 13.3, it may write an operand's registers while a product still reads them.
"""

import re
from dataclasses import dataclass

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P[T\d] )?([\w.]+) ?(.*?) ?;")
_PRODUCT = re.compile(r"[HQI]GMMA\.64x(\d+)")
_ONLY_READS = re.compile(r"\w*SETP|FCHK|R2P|BAR|BRX|RET|WARPSYNC|NANOSLEEP|MATCH.ALL")
_FIRST_REGISTER = re.compile(r"(?:!?U?P[T\d], )*R(\d+)")
_WIDTHS = {4: re.compile(r"\.128|LDSM.*\.4$"), 2: re.compile(r"\.64$|\.64\.|WIDE|CS2R$|LDSM.*\.2$")}
_MOST_GROUPS = 9  # no wait tells older ones apart


@dataclass(frozen=True)
class Instruction:
    address: int
    conditional: bool
    name: str
    operands: str

    def __str__(self):
        return f"{self.address:x} {self.name} {self.operands}"

    @property
    def written(self):
        first = _FIRST_REGISTER.match(self.operands)
        if not first or _ONLY_READS.match(self.name):
            return set()
        if product := _PRODUCT.match(self.name):
            width = int(product[1]) // 2
        else:
            width = next((n for n, names in _WIDTHS.items() if names.search(self.name)), 1)
        return set(range(int(first[1]), int(first[1]) + width))

    @property
    def operand(self):
        """The registers of a product's left operand, if that is not a tile."""
        found = _PRODUCT.match(self.name) and re.match(r"R\d+, R(\d+)", self.operands)
        return frozenset(range(int(found[1]), int(found[1]) + 4) if found else ())

    @property
    def renews(self):
        """As `renewed` in csrc/hopper/chosen/blocks.cuh does."""
        first, *sources = self.operands.replace(".reuse", "").split(", ")
        return self.name == "LOP3.LUT" and first in sources

    @property
    def target(self):
        return int(self.operands.rpartition("0x")[2], 16) if self.name.startswith("BRA") else None


def read_kernels(listing):
    """Gives each symbol's instructions, from what `cuobjdump --dump-sass` prints."""
    for text in listing.split("Function : ")[1:]:
        found = _INSTRUCTION.findall(text)
        yield text.split()[0], [Instruction(int(a, 16), bool(c), n, o) for a, c, n, o in found]


def lost_operands(code):
    """Only kept queries meet the rows of a 16-bit tile, and their loop only renews them."""
    loops = [(i.target, i.address) for i in code if i.target is not None and i.target < i.address]
    for product in code:
        if product.operand and product.name.startswith("H") and "tnspB" not in product.operands:
            around = [(a, b) for a, b in loops if a <= product.address <= b]
            begin, end = min(around, key=lambda loop: loop[1] - loop[0], default=(0, 0))
            writes = [i for i in code[begin // 16 : end // 16] if i.written & product.operand]
            if end and not writes:
                yield f"no step renews the operand of {product}"
            for other in [i for i in writes if not i.renews][:1]:
                yield f"{other} overwrites the operand of {product}"


def early_writes(code):
    """Follows every path with the operands of each group in flight; the last is still open."""
    waiting, seen = [(0, (frozenset(),))], set()
    while waiting:
        state = index, groups = waiting.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        at = code[index]
        if any(groups) and at.written & frozenset().union(*groups):
            yield f"{at} writes an operand in flight"
        if _PRODUCT.match(at.name):
            groups = (*groups[:-1], groups[-1] | at.operand)
            groups += (frozenset(),) * ("gsb0" in at.operands)
        elif at.name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(at.operands.rpartition("0x")[2], 16) :]
        while len(groups) > (_MOST_GROUPS if groups[0] else 1):
            groups = (groups[0] | groups[1], *groups[2:])
        if at.target is not None:
            waiting.append((at.target // 16, groups))
        always = not at.conditional and "," not in at.operands
        if not (always and at.name.startswith(("BRA", "EXIT"))):
            waiting.append((index + 1, groups))


def faults(listing):
    return [
        f"{symbol}: {fault}"
        for symbol, code in read_kernels(listing)
        if any(instruction.operand for instruction in code)
        for fault in dict.fromkeys([*lost_operands(code), *early_writes(code)])
    ]
