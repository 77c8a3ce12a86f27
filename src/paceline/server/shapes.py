"""Fields that vLLM's replies always have. OpenAI's client raises if one that is read is missing."""

from msgspec import Struct


class NoTransfers(Struct, kw_only=True):
    """They report features that paceline lacks, and so are always null."""

    kv_transfer_params: None = None
    ec_transfer_params: None = None
    metrics: None = None
