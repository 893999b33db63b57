"""Prints what a library launches for seeded calls, so that diff can compare two libraries."""

import argparse
import hashlib
import signal
import tempfile
from pathlib import Path

from tests.stand_in.calls import make_call
from tests.stand_in.gpus import GPUS
from tests.stand_in.harness import CSRC, Harness, Memset, Programs
from tests.stand_in.script import BASE


def place(call, address):
    """An address, by the buffer that it lies in."""
    starts = {buffer.offset: buffer.name for buffer in call.buffers} | {call.end: "workspace"}
    start = max((start for start in starts if start <= address - BASE), default=None)
    return hex(address) if start is None else f"{starts[start]}+{address - BASE - start}"


def describe(outcome, fields):
    call = outcome.call
    plan = f"{outcome.family} {outcome.kernel} workspace={outcome.workspace_bytes}"
    refusal = f"refused with {outcome.status}: {outcome.message}"
    yield f"{call.name} {call.direction}: {refusal if outcome.status else plan}"
    for event in outcome.events:
        if isinstance(event, Memset):
            yield f"  memset {place(call, event.address)} bytes={event.bytes}"
            continue
        values = [item for parameter in event.parameters for item in parameter.items()]
        digest = hashlib.sha256(repr([value for _, value in values]).encode()).hexdigest()[:16]
        yield (
            f"  {event.kernel} grid={event.blocks} block={event.threads} cluster={event.cluster}"
            f" shared={event.shared_bytes} pdl={event.pdl}" + f" parameters={digest}" * (not fields)
        )
        for name, value in values if fields else ():
            if value:
                yield f"    {name} = {place(call, value) if name in event.pointers else value}"


def main():
    parser = argparse.ArgumentParser("python -m tests.stand_in", description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--csrc", type=Path, default=CSRC, help="the sources it was built from")
    parser.add_argument("--gpu", choices=GPUS, action="append", help="default: all")
    parser.add_argument("--first", type=int, default=0, help="the first call's seed")
    parser.add_argument("--calls", type=int, default=2000, help="for each GPU")
    parser.add_argument("--fields", action="store_true", help="list parameters' nonzero fields")
    arguments = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    calls = [make_call(arguments.first + index) for index in range(arguments.calls)]
    with tempfile.TemporaryDirectory() as folder:
        harness = Harness(arguments.library, Programs.build(Path(folder)), arguments.csrc)
        for name in arguments.gpu or GPUS:
            for outcome in harness.run(GPUS[name], calls, any_cubin=True):
                print(name, "\n".join(describe(outcome, arguments.fields)))


main()
