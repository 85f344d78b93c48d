import pytest

from tests.support.spending import configure


@pytest.fixture
def provider(aws, folders):
    return aws.provider(folders)


@pytest.fixture
def account(aws, home, brisk):
    """In the config. Its machines take no SSH."""
    configure(home, aws)
    return aws
