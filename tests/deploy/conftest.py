import pytest


@pytest.fixture(autouse=True)
def _only_when_asked(request):
    if request.node.get_closest_marker("deploy") and "deploy" not in request.config.option.markexpr:
        pytest.skip("takes minutes, and most need root or Kubernetes' programs: run .ci/deploy, or pytest -m deploy")
