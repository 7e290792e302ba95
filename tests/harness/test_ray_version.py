import httpx
import pytest

from vrepro.cluster.api import RayApi, RayError


def test_a_ray_that_cannot_place_jobs_is_named_with_the_fix():
    def api(version):
        answer = httpx.MockTransport(lambda _: httpx.Response(200, json={"ray_version": version}))
        found = RayApi("http://127.0.0.1:1", None)
        found._client = httpx.Client(base_url=found.url, transport=answer)
        return found

    api("2.54.0").require_label_selectors()
    with pytest.raises(RayError, match=r"has Ray 2\.53\.0.*upgrade it to 2\.54"):
        api("2.53.0").require_label_selectors()
