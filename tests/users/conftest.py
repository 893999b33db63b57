from tests.build.conftest import cli, environ, fake_cuda, run, toy

__all__ = ["cli", "environ", "fake_cuda", "run", "toy"]
