from tests.attention.stand_ins import gpu  # noqa: F401
