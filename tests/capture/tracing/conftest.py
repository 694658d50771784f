import pytest

from tests.capture.tracing.trees import decorated, traced


@pytest.fixture(params=[traced, decorated])
def tree_of(request):
    """Both ways to a tree must give the same rows."""
    return request.param
