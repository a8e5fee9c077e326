from tests.support.folders import exported  # noqa: F401
