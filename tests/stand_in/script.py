"""Writes calls as the lines that replay.cpp reads."""

import struct

from tests.stand_in.calls import Buffer

BASE = 1 << 46  # of device memory, under the stand-in
STRUCTS = ("fa_forward_call", "fa_backward_call", "fa_append", "fa_descale")


def _word(value, code):
    if isinstance(value, Buffer):
        return f"@{value.offset}"
    if code == "d":
        [value] = struct.unpack("<Q", struct.pack("<d", value))
    return value if isinstance(value, str) else str(value % 2**64)


def _words(layout, values):
    assert set(values) <= set(layout.fields), set(values) - set(layout.fields)
    return [_word(values.get(name, 0), code) for name, (_, code) in layout.fields.items()]


def call_line(call, layouts):
    """Every field of the header is eight bytes wide. The structs that it points to come after."""
    layout, fields, tail = layouts[f"fa_{call.direction}_call"], dict(call.fields), []
    if call.append:
        fields["append"] = f"&{len(layout.fields)}"
        tail += _words(layouts["fa_append"], call.append)
    if call.descales:
        fields["descale"] = f"&{len(layout.fields) + len(tail)}"
        tail += [word for d in call.descales for word in _words(layouts["fa_descale"], d)]
    return " ".join([call.direction, str(call.end), *_words(layout, fields), *tail])
