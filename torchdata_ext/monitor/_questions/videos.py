"""Does the order of the frames make ``VideoFrames`` open its videos again and again?"""

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext.monitor._questions import advice
from torchdata_ext.monitor._questions.answers import Answer, answer
from torchdata_ext.monitor._questions.figures import EpochFigures

_OPENED_SHARE = 0.25  # of the samples
_LEAST_ROUNDS = 3  # each process has opened so many times ``max_open`` videos
_BLOCK_FRAMES = 60


def reopened(epoch: EpochFigures, traits: LoaderTraits) -> Answer | None:
    reads, opened, max_open = epoch.used.decoders
    least = max(_OPENED_SHARE * reads, _LEAST_ROUNDS * max_open * max(1, epoch.counters.workers))
    if not reads or opened < least:
        return None
    evidence = f"{epoch.waits()}. VideoFrames opened a video for {opened:,} of {reads:,} samples."
    if traits.window is not None and traits.window > max_open:
        return answer(
            "video-order",
            epoch.wait_cost,
            f"The block shuffle's window of {traits.window} exceeds VideoFrames' max_open of {max_open}.",
            evidence,
            f"Pass window={max_open} to the shuffle. Or pass max_open={traits.window} to VideoFrames, which "
            "keeps that many decoders in each worker's memory.",
        )
    is_computing = epoch.stalled and not epoch.split.mostly_waits
    change = advice.block_shuffle(traits, f"block_size={_BLOCK_FRAMES}, window={max_open}, ordered=True")
    if not (is_computing and change):
        return None
    summary = "The shuffle makes VideoFrames open a video and seek for most samples."
    return answer("video-order", epoch.wait_cost, summary, evidence, change.strip())
