"""Markers that every part of the suite may use."""


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "sanitize: a small sample to run under compute-sanitizer")
