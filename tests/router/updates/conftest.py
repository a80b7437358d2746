from functools import cache

import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """trained(seed) is the tiny Llama with other weights."""

    @cache
    def write(seed, family="llama", **options):
        return write_checkpoint(tmp_path_factory.mktemp("trained"), family, seed, **options)

    return write
