"""Markers that every part of the suite may use."""


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "sanitize: a small sample to run under compute-sanitizer")
    config.addinivalue_line("markers", "leaves_hopper: hopper may hand these calls to portable")
    config.addinivalue_line("markers", "no_attention: uses a family's fixture, but runs no kernel")
