"""What one request may hold. docs/serving.md states each figure."""

MAX_HEAD_BYTES = 64 * 2**10  # the request line and the headers
MAX_HEADERS = 256  # parsed, each takes over a hundred bytes
MAX_HEAD_SECONDS = 20
MAX_PIPELINED_REQUESTS = 64  # sent on one connection ahead of their replies
MIN_BODY_PROGRESS_BYTES = 2**10  # a body that brings less within the time-out has stopped
MAX_BODY_BYTES = 16 * 2**20
MAX_FORM_BYTES = 32 * 2**20  # with a recording; OpenAI and vLLM take files of 25 MB
# A body over the first size gets a 503 while those of all open requests are over the second.
OPEN_BODY_BYTES = ((2**20, 512 * 2**20), (16 * 2**10, 576 * 2**20))
MAX_JSON_DEPTH = 200
# Parsing holds the event loop, and these cost far more parsed than as text.
MAX_JSON_PARTS = 200_000  # strings, keys, arrays and objects
MAX_JSON_VALUES = 2_000_000
MAX_FORM_FIELDS = 64
MAX_AUDIO_SECONDS = 4 * 3600
MAX_MESSAGES = 10_000
MAX_TOOL_GRAMMARS = 64
MAX_SEQUENCES = 1024  # prompts times n
MAX_PROMPT_SCORES = 4_000_000  # prompt tokens times n times logprobs per token
MAX_REQUEST_ID_CHARS = 256  # the id is repeated in every chunk
MAX_ADAPTERS = 4096  # offered as models at once
MAX_STORED_RESPONSE_BYTES = 64 * 2**20  # for each API key
RETRY_AFTER_SECONDS = 1
