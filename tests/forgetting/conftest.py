import pytest


@pytest.fixture(params=["whole", "in parts"])
def any_size(request):
    if request.param == "in parts":
        request.getfixturevalue("tiny_parts")
