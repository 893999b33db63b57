from pathlib import Path

import pytest

from flash_attn.utils.distributed import get_dim_for_local_rank
from tests.ranks import torchrun


@pytest.mark.slow
def test_collectives_and_a_split_vocabulary():
    assert torchrun(Path(__file__).with_name("distributed_rank.py"), 3).count("agrees") == 5 * 3


def test_low_ranks_take_the_remainder():
    assert [get_dim_for_local_rank(10, 4, rank) for rank in range(4)] == [3, 3, 2, 2]
    assert [get_dim_for_local_rank(84, 3, rank, 8) for rank in range(3)] == [32, 24, 24]
