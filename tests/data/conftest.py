from tests.config.conftest import in_empty_folder  # noqa: F401
