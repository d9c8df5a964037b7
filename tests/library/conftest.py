import pytest

from tests.library.actors import Actor


@pytest.fixture
def actor():
    """Makes actors. List it after the mount, so that they go first."""
    made = []

    def make():
        made.append(Actor())
        return made[-1]

    yield make
    for each in made:
        each.kill()
