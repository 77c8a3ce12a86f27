"""What one image or video may hold, and what fetching may take. docs/images.md states each."""

MAX_FETCHED_BYTES = 128 * 2**20  # all the downloads and local files of one request
MAX_FETCH_SECONDS = 30  # for all the downloads of one request
MAX_REDIRECTS = 5
MAX_IMAGE_PIXELS = 80_000_000
MAX_PROMPT_PIXELS = 2**31  # in all its images, and its frames that are given as images
MAX_SIDE = 32_768  # resizing takes memory for one side of the source times one of the result
MAX_FRAME_PIXELS = 4096 * 4096
MAX_VIDEO_SECONDS = 3600
MAX_VIDEO_FRAMES = 108_000
MAX_VIDEO_PIXELS = 2**36  # in all of a prompt's video files, since every frame is decoded
