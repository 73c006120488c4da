"""Finding and decoding the frames of one video file, for ``VideoFrames``."""
