"""What an executor and its ranks say to each other: MessagePack, so never code."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from paceline.config.parallel import Place
from paceline.messages import AdapterSpec, EngineInfo, TokenMask
from paceline.process.payloads import Answer as Answer
from paceline.process.payloads import Failed as Failed
from paceline.process.repeats import Repeats, restore_repeats, strip_repeats
from paceline.worker.protocol import Feedback, Outcomes, StepPlan, StepResult, Transfers


class _Message(Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    options: str  # from `encode_options`
    place: Place
    log_level: int


class Forward(_Message):
    """Settings that the plan's new rows share are sent once."""

    stripped: StepPlan
    repeats: Repeats
    feedback: list[Feedback]  # for the stages before the last

    @classmethod
    def of(cls, plan: StepPlan, feedback: list[Feedback]) -> "Forward":
        new_rows, repeats = strip_repeats(plan.new_rows)
        return cls(replace(plan, new_rows=new_rows), repeats, feedback)

    def plan(self) -> StepPlan:
        restore_repeats(self.stripped.new_rows, self.repeats)
        return self.stripped


class Sample(_Message):
    masks: dict[int, TokenMask]


class Read(_Message):
    """Wait for the last draw, and send its result. One rank of the last stage is asked."""


class Transfer(_Message):
    transfers: Transfers


class Poll(_Message):
    """Send the outcomes of the transfers that have ended, even if there are none."""


class LoadAdapter(_Message):
    query_id: int
    slot: int | None
    adapter: AdapterSpec


class Call(_Message):
    query_id: int
    method: str
    args: list[Any]
    kwargs: dict[str, Any]


Command = Start | Forward | Sample | Read | Transfer | Poll | LoadAdapter | Call


class Ready(_Message):
    info: EngineInfo
    forward_waits: bool  # whether launching a step takes about as long as running it


class Stepped(_Message):
    result: StepResult


class Polled(_Message):
    outcomes: Outcomes


Event = Ready | Stepped | Polled | Answer | Failed


class Pong(_Message):
    """A thread of the rank sends one for each ping, which is a message of None."""

    progress: int  # grows with each command and each exchange
    state: Literal["idle", "waiting", "working"]  # waiting is for another rank
    is_computing: bool  # its device is the CPU, which it has used since the last ping
