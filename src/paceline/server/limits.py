"""What one request may hold. docs/serving.md states each figure."""

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 200
MAX_JSON_CONTAINERS = 200_000  # arrays and objects; each costs far more parsed than as text
MAX_MESSAGES = 10_000
MAX_SEQUENCES = 1024  # prompts times n
MAX_PROMPT_SCORES = 4_000_000  # prompt tokens times n times logprobs per token
MAX_REQUEST_ID_CHARS = 256  # the id is repeated in every chunk
MAX_STORED_RESPONSE_BYTES = 64 * 2**20
RETRY_AFTER_SECONDS = 1
