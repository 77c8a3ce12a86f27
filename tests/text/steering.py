"""Leading a model to a text, as far as its constraint lets it go."""

import re

from paceline import SamplingParams
from paceline.v1.sample.logits_processor import AdapterLogitsProcessor


class Steered(AdapterLogitsProcessor):
    """Favours the wanted token, which stays banned if a mask has banned it."""

    def new_req_logits_processor(self, params):
        wanted = (params.extra_args or {}).get("wanted")

        def edit(output, logits):
            logits[wanted[min(len(output), len(wanted) - 1)]] += 1e4
            return logits

        return edit if wanted else None


def _spelled(llm, text):
    """xgrammar 0.2.9 accepts the token `")]` after a string, but leaves it out of its mask."""
    is_xgrammar = llm.llm_engine.args.structured_outputs.backend == "xgrammar"
    parts = re.split(r'(?<=")(?=\)\])', text) if is_xgrammar else [text]
    return [i for part in parts for i in llm.get_tokenizer().encode(part, False)]


def allowed(llm, constraint, texts):
    """Those of the texts that the constraint lets the model write and then end."""
    tokenizer = llm.get_tokenizer()
    wanted = [[*_spelled(llm, text), tokenizer.eos_token_id] for text in texts]
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=len(ids),
            structured_outputs=constraint,
            extra_args={"wanted": ids},
        )
        for ids in wanted
    ]
    results = llm.generate([[5]] * len(texts), params, use_tqdm=False)
    written = [list(result.outputs[0].token_ids) for result in results]
    return [text for text, ids, got in zip(texts, wanted, written, strict=True) if ids == got]
