"""From a frame as it was sent to crops: `images` for whole pictures, and `video` for packets."""
