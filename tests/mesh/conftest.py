import pytest
from structlog.testing import capture_logs


@pytest.fixture
def logs():
    with capture_logs() as entries:
        yield entries
