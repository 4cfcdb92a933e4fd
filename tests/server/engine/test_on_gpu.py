"""A whole server on CUDA, for every model family. `fast` rehearses it on a CPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gatrack
from tracking import on_gpu

FAMILIES = "fast", "accurate", "siamgat", "cgacd"


@pytest.mark.parametrize(
    ("family", "device"), [("fast", "cpu"), *(on_gpu(name, "cuda", id=name) for name in FAMILIES)]
)
def test_sessions_share_batches_and_agree_with_the_cpu(
    serve, checkpoint, small_sam, clip, family, device
):
    model = str({"fast": "fast", "accurate": small_sam, **checkpoint}[family])
    settings = {"model": model, "preset": "otb" * (family == "siamgat"), "half_precision": False}

    def follow(client):
        with client.start_session(clip.jpegs[0], [clip.ball[0], clip.fish[0]]) as session:
            results = list(session.track(clip.jpegs[1:3]))
        return [(*(t.box or [0] * 4), t.score) for r in results for t in r.targets.values()]

    with gatrack.LocalClient(device="cpu", **settings) as local:
        expected = follow(local)
    served = serve(device=device, max_batch=8, **settings)
    with ThreadPoolExecutor(6) as threads:
        found = list(threads.map(follow, [served.client] * 6))
    assert served.client.info().device == device
    assert served.metric("batch_size_sum") >= 1.5 * served.metric("batch_size_count")
    # A mask's box moves by whole pixels of its crop.
    np.testing.assert_allclose(found, [expected] * 6, atol=2 if family == "accurate" else 0.2)
