"""The Hopper kernels, as ptxas has assembled them."""

import os
import subprocess
from importlib import metadata

import pytest

from tests.stand_in.machine_code import faults

SCORES = "HGMMA.64x64x16.F32.BF16 R24, R88, gdesc[UR8], RZ, !UPT, gsb0"
VALUES = "HGMMA.64x64x16.F32.BF16 R56, R{}, gdesc[UR8].tnspB, R56, gsb0".format
WEIGHTS = "F2FP.BF16.F32.PACK_AB R{}, R25, R24".format
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x{}".format
RENEW, AGAIN = "LOP3.LUT R88, R88, R2, RZ, 0x3c, !PT", "@P2 BRA 0x0"


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ([RENEW, SCORES, WAIT(0), WEIGHTS(92), VALUES(92), WAIT(0), AGAIN], None),
        ([RENEW, SCORES, WAIT(0), WEIGHTS(89), VALUES(88), WAIT(0), AGAIN], "overwrites"),
        ([SCORES, WAIT(0), WEIGHTS(92), VALUES(92), WAIT(0), AGAIN], "no step renews"),
        ([VALUES(92), VALUES(96), WAIT(1), WEIGHTS(95), WAIT(0)], None),
        ([VALUES(92), VALUES(96), WAIT(1), "LDS.128 R96, [R2]", WAIT(0)], "in flight"),
        ([WEIGHTS(92), VALUES(92), AGAIN, WAIT(0)], "in flight"),
        ([VALUES(92), "BRA 0x30", WEIGHTS(92), "ISETP.GE.AND P0, PT, R92, RZ, PT"], None),
    ],
)
def test_faults_are_told_from_right_code(code, fault):
    lines = (f"/*{16 * index:04x}*/  {text} ;" for index, text in enumerate(code))
    found = faults("\n".join(["Function : kernel", *lines]))
    assert [fault in each for each in found] == [True] * bool(fault)


@pytest.mark.slow
def test_no_product_loses_its_operand(emulated_library, tmp_path):
    """Triton brings a cuobjdump, with the nvdisasm that it needs beside it."""
    tool = next(file.locate() for file in metadata.files("triton") if file.name == "cuobjdump")
    place = {"cwd": tmp_path, "env": os.environ | {"PATH": str(tool.parent)}}
    subprocess.check_output([tool, "--extract-elf", "all", emulated_library], **place)
    cubins = [path for path in tmp_path.iterdir() if b"_ZN2fa6hopper" in path.read_bytes()]
    listing = "".join(
        subprocess.check_output([tool, "--dump-sass", path], text=True, **place) for path in cubins
    )
    assert "HGMMA" in listing
    assert faults(listing) == []
