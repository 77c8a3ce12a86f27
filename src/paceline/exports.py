"""The names that `paceline` offers. The package imports this module on the first use of one."""

from paceline.api.async_llm import AsyncLLM as AsyncLLM
from paceline.api.async_llm import AsyncLLMEngine as AsyncLLMEngine
from paceline.api.llm import LLM as LLM
from paceline.api.llm_engine import LLMEngine as LLMEngine
from paceline.config.args import AsyncEngineArgs as AsyncEngineArgs
from paceline.config.args import EngineArgs as EngineArgs
from paceline.inputs import PromptType as PromptType
from paceline.inputs import TextPrompt as TextPrompt
from paceline.inputs import TokensPrompt as TokensPrompt
from paceline.outputs import ClassificationOutput as ClassificationOutput
from paceline.outputs import ClassificationRequestOutput as ClassificationRequestOutput
from paceline.outputs import CompletionOutput as CompletionOutput
from paceline.outputs import EmbeddingOutput as EmbeddingOutput
from paceline.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
from paceline.outputs import PoolingOutput as PoolingOutput
from paceline.outputs import PoolingRequestOutput as PoolingRequestOutput
from paceline.outputs import RequestOutput as RequestOutput
from paceline.outputs import ScoringOutput as ScoringOutput
from paceline.outputs import ScoringRequestOutput as ScoringRequestOutput
from paceline.pooling_params import PoolingParams as PoolingParams
from paceline.sampling_params import SamplingParams as SamplingParams
