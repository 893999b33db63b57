import pytest

from flash_attn_dist.matrix.file import read_matrix
from tests.build.toy import REPOSITORY


@pytest.fixture(scope="session")
def matrix():
    return read_matrix(REPOSITORY / "build_matrix.yaml")
