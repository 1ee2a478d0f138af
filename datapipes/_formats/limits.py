"""The default limits on what a reader takes into memory, in bytes."""

MAX_SIZE = 1 << 26  # of a line or row; a longer one is almost surely a file of another format
MAX_RECORD = 1 << 28  # a TFRecord may hold a whole video
MAX_CONTENTS = 1 << 30  # of what is held whole, and may take several times its size once it is parsed
MAX_MEMBER_BYTES = 1 << 32  # of one file in an archive
