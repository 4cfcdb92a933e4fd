"""A replica dies between two keyframes of a real RTSP camera."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from clips import mean_iou
from gatrack import Frame, open_video
from harness import eventually
from streams import RtspCamera

GROUP = 25


@pytest.mark.timeout(900)
def test_a_replica_is_killed_between_keyframes(cluster, clients, clip, tmp_path, full, report):
    def filmed():
        for packet in open_video(camera.url).packets:
            if packet.keyframe and stopped.is_set():
                return
            sent.append(packet)
            yield Frame(packet, packet.index)

    def run():
        frames = filmed()
        with client.start_session(next(frames), box) as session:
            for result in session.track(frames):
                results.append(result)

    def wait_for(condition):
        def is_met():
            with suppress(TimeoutError):
                running.result(0)
            return condition()

        eventually(is_met, 60)

    pictures = [np.ascontiguousarray(frame[::2, ::2]) for frame in clip.frames[:4]]
    box, client = [value / 2 for value in clip.ball[1]], clients(cluster.address)
    sent, results, stopped, kills = [], [], threading.Event(), 20 if full else 1
    camera = RtspCamera(pictures, tmp_path, g=str(GROUP), bf="2", sc_threshold="0")
    with camera, ThreadPoolExecutor() as threads:
        running = threads.submit(run)
        try:
            for _ in range(kills):
                wait_for(lambda: results and cluster.total("streams"))
                victim = max(cluster.replicas, key=lambda replica: replica.metric("streams"))
                wait_for(lambda: 5 <= results[-1].frame_id % GROUP <= GROUP - 8)
                victim.kill()
                goal = len(results) + 10
                wait_for(lambda goal=goal: len(results) > goal)
                victim.start()
                cluster.wait_until_whole()
        finally:
            stopped.set()
        running.result()
    assert [result.frame_id for result in results] == sorted(each.index for each in sent[1:])
    with client.start_session(sent[0], box) as session:
        undisturbed = [result.box for result in session.track(sent[1:])]
    agreement = mean_iou([result.box for result in results], undisturbed)
    report(kills=kills, pictures_each_answered_once=len(results), iou_with_undisturbed=agreement)
    assert agreement >= 0.97
