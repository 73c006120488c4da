"""The videos that the benchmarks read."""

from pathlib import Path

import av
import numpy as np

HEIGHT, WIDTH, FPS, KEYFRAME_INTERVAL = 240, 320, 30, 30
LEVEL_TOLERANCE_MIB = 16  # memory is level if no later epoch ends more than this above the first


def write_videos(
    directory: Path,
    count: int,
    frames: int,
    keyframe_interval: int = KEYFRAME_INTERVAL,
    shape: tuple[int, int] = (HEIGHT, WIDTH),
) -> list[str]:
    """H.264 with B-frames, of a noisy texture that pans. Eight are encoded; any more are copies of them."""
    height, width = shape
    for number in range(count):
        path = directory / f"{number:04}.mp4"
        if number >= 8:
            path.write_bytes((directory / f"{number % 8:04}.mp4").read_bytes())
            continue
        rng = np.random.default_rng(number)
        texture = rng.integers(0, 224, (height // 8, width // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        texture += rng.integers(0, 32, texture.shape, np.uint8)
        options = {"preset": "veryfast", "g": str(keyframe_interval)}
        with av.open(str(path), "w") as output:
            stream = output.add_stream("libx264", rate=FPS, options=options)
            codec = stream.codec_context
            codec.height, codec.width, codec.pix_fmt = height, width, "yuv420p"
            for step in range(frames):
                image = np.roll(texture, (step, 2 * step), (0, 1))
                output.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            output.mux(stream.encode())
    return sorted(map(str, directory.iterdir()))
