"""The matrix file, as people edit it."""

import json
import random

import pytest

from flash_attn_dist.cli import main
from flash_attn_dist.errors import Problem
from flash_attn_dist.matrix.file import read_matrix

SMALL = """\
format: 1
os:
  linux-x86_64: ubuntu-24.04
wheels:
  main:
    os: linux-x86_64
    serves: [12]
    nvcc: 12.9
    archs: [80, 90]
torch:
  2.10:
    cuda: [12.6, 12.8]
    python: [3.10, 3.13t]
exclude:
  - cuda: 12.6
    python: 3.13t
    reason: It does not exist.
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "matrix.yaml"


@pytest.fixture
def read(file):
    def read(text, encoding="utf-8"):
        file.write_bytes(text.encode(encoding))
        return read_matrix(file)

    return read


def test_versions_stay_as_they_were_typed(read, file, capsys):
    read(SMALL)
    assert main(["matrix", str(file), "--json"]) == 0
    common = {"torch": "2.10", "os": "linux-x86_64", "wheel": "main"}
    assert json.loads(capsys.readouterr().out)["cells"] == [
        {"cuda": "12.6", "python": "3.10", **common},
        {"cuda": "12.8", "python": "3.10", **common},
        {"cuda": "12.8", "python": "3.13t", **common},
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("format", "\ufeff---\nformat"),
        ("[3.10, 3.13t]", "3.10, 3.13t"),
        ("[3.10, 3.13t]", "[\u201c3.10\u201d, '3.13t',]"),
        ("[3.10, 3.13t]", "\n      - 3.10\n      - 3.13t"),
        ("[80, 90]", "sm_90a;8.0+PTX"),
        ("[12]", "12"),
        ("nvcc: 12.9", "nvcc: 12.9\n    experimental: No\n    disable:"),
    ],
)
def test_other_spellings_mean_the_same(read, old, new):
    assert read(SMALL.replace(old, new)) == read(SMALL) == read(SMALL, "utf-16")


@pytest.mark.parametrize(
    ("old", "new", "line", "advice"),
    [
        ("    python: [", "    pyhton: [", 13, "did you mean 'python'"),
        ("exclude", "excludes", 14, "did you mean 'exclude'"),
        ("    os: linux-x86_64", "    os: linux_x86-64", 6, "did you mean 'linux-x86_64'"),
        ("  linux-x86_64:", "  Windows:", 3, "did you mean 'windows-x86_64'"),
        ("- cuda: 12.6", "- cuda: 12.66", 15, "did you mean '12.6'"),
        ("nvcc: 12.9", "nvcc: 12.9\n    disable: [hdim_64]", 9, "did you mean 'HDIM64'"),
        ("format: 1", "format: 1\nurl: https://{ownr}.example", 2, "did you mean 'owner'"),
        ("nvcc: 12.9", "nvcc: 12.9\n    nvcc: 13.0", 9, "duplicate key 'nvcc'.* line 8"),
        ("exclude:", "  '2.10': {}\nexclude:", 14, "duplicate key '2.10'.* line 11"),
        ("[3.10, 3.13t]", "[3.10, 3.10]", 13, "listed twice"),
        ("[3.10, 3.13t]", "[3.1, 3.13t]", 13, "such as 3.10"),
        ("[80, 90]", "[70]", 9, "not a GPU target with kernels"),
        ("[12.6, 12.8]", "[12.6, 13.0]", 12, r"no wheel serves torch 2.10\+cu130"),
        ("[12]", "[12, rocm]", 7, "cannot serve ROCm"),
        ("    reason: It does not exist.\n", "", 15, "'reason' is missing"),
        ("    nvcc: 12.9\n", "", 6, "'nvcc' is missing"),
        ("  main:", "  $(id):", 5, "letters, digits"),
        ("    serves", "\tserves", 7, "spaces, not tabs"),
        ("[80, 90]", "[80, 90", 10, "from line 9"),
        ("nvcc: 12.9\n    archs: [80, 90]", "nvcc: 12.6\n    archs: 120", 9, "sm_120 needs 12.8"),
        ("[80, 90]", "[80, 95]", 9, "knows no sm_95"),
        ("[80, 90]", "80\n    disable: SM80", 10, "keeps only sm_90"),
        ("[80, 90]", "80\n    disable: HDIM64 HDIM96 HDIM128 HDIM192 HDIM256", 10, "no head size"),
        ("format: 1", "format: 1\nversions: [2.8.2+cu12]", 2, "such as 2.7.4.post1"),
        ("format: 1", "format: 2", 1, "the only format"),
    ],
)
def test_a_mistake_gets_its_line_and_a_remedy(read, old, new, line, advice):
    with pytest.raises(Problem, match=rf"(?s)matrix.yaml, line {line}: .*{advice}"):
        read(SMALL.replace(old, new))


@pytest.mark.parametrize(("nvcc", "reason"), [("12.6", "would both be"), ("13.0", "all serve")])
def test_two_wheels_cannot_share_a_file_or_a_cell(read, nvcc, reason):
    second = f"  second: {{os: linux-x86_64, serves: 12, nvcc: {nvcc}, archs: 80}}\ntorch:"
    with pytest.raises(Problem, match=reason):
        read(SMALL.replace("torch:", second))


@pytest.mark.parametrize(
    ("text", "reason"),
    [("", "is empty"), ("#" * 200_000, "limit"), ("[" * 50_000, "too deeply"), ("é", "UTF-8")],
    ids=range(4),
)
def test_files_that_are_no_matrix(read, text, reason):
    with pytest.raises(Problem, match=reason):
        read(text, "latin-1")


def test_any_slip_gives_a_matrix_or_an_error_with_a_line(read):
    rng = random.Random(0)
    for _ in range(500):
        at = rng.randrange(len(SMALL))
        slip = rng.choice(["", *" \n:-[]{},&*#!'\"x0"])
        try:
            matrix = read(SMALL[:at] + slip + SMALL[at + rng.randint(0, 6) :])
        except Problem as problem:
            assert ", line " in problem.what and problem.fix
        else:
            assert all(matrix.wheel(c.wheel).covers(c.cuda, c.os) for c in matrix.cells)
