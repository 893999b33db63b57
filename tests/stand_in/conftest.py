from tests.stand_in.builds import *  # noqa: F403
