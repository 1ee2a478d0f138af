"""Speech beside Lhotse, and video clips beside torchcodec and decord2."""
