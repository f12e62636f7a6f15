import contextlib


@contextlib.contextmanager
def fastest(pipeline, ids):
    yield False


def is_to_blame(e):
    return False


def in_pieces(p):
    return contextlib.nullcontext()
