"""Times engines that speculate against a plain one, on the same conversations.

They take turns, request by request. Times include the prompts, and the steps in which the draft
length is still being found. A conversation's later turns use the prefix cache. It is reset before
each new conversation, so none drafts from another's replies.
"""

import argparse
import json
import time
from collections import Counter
from contextlib import ExitStack

from benchmarks.speculation.distil_prompts import HELD_OUT
from benchmarks.speculation.editing import CONVERSATIONS
from paceline import LLM, SamplingParams

_LONGEST_MATCH = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 32}
SPECULATIONS = [
    {"method": "suffix"},
    {"method": "ngram", "num_speculative_tokens": 8},
    # Among the best on replays of `edits` with simulated step times: adaptive, and then fixed.
    _LONGEST_MATCH | {"num_speculative_tokens": 12},
    _LONGEST_MATCH | {"num_speculative_tokens": 5, "adaptive": False},
]

REPORT = """\
The harbour at Elmsworth was rebuilt after the storm of the previous winter. Workers raised the \
sea wall by two metres, replaced the wooden piers with concrete ones, and dredged the channel so \
that larger boats could enter at low tide. The council paid for the work by selling an unused \
warehouse near the railway station. Fishermen, who had moved their boats to the next town, began \
to return in April, and the weekly market opened again in June. Not everyone was pleased: some \
residents said that the new wall hid the view from their kitchens, and a group of bird watchers \
warned that the dredging had disturbed the mud flats where geese feed in autumn. The council has \
promised to count the birds every month, and to publish the results in the local library."""
RECIPE = """\
Rinse two cups of red lentils until the water runs clear. Warm a spoonful of oil in a heavy pot, \
add a chopped onion and three cloves of garlic, and cook them gently for five minutes. Stir in \
cumin, turmeric and a pinch of dried chilli, then pour in the lentils with six cups of stock. \
Bring everything to the boil, lower the heat, and leave the lid half open for twenty minutes. \
When the lentils have fallen apart, add the juice of one lemon and enough salt to bring out the \
flavour. Serve the soup in warm bowls, with fresh coriander on top and flat bread on the side. \
Whatever is left over will keep in the refrigerator for three days."""
CODE = """\
def summarize(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = sum(item.price * item.quantity for item in order.items)
        if order.coupon is not None:
            amount -= min(order.coupon.value, amount)
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    lines = [f"{name}: {value:.2f}" for name, value in ranked[:10]]
    return "\\n".join(lines)"""
REPEATS = [
    f"Repeat this text word for word:\n\n{REPORT}",
    f"Rename the function to top_customers. Give only the code.\n\n```python\n{CODE}\n```",
    f"Copy the following text exactly:\n\n{RECIPE}",
]
QUESTIONS = [[prompt] for prompt in HELD_OUT]
# Conversations, each a list of the user's turns, and how they are sampled.
WORKLOADS = {
    "edits": (CONVERSATIONS, {"max_tokens": 320}),
    "repeats": ([[prompt] for prompt in REPEATS], {"max_tokens": 192}),
    "fresh": (QUESTIONS, {"max_tokens": 192}),
    # The worst case: tokens recur, so there are matches, but what follows them is at random.
    "noise": (
        QUESTIONS,
        {
            "max_tokens": 96,
            "ignore_eos": True,
            "temperature": 2.0,
            "frequency_penalty": 2.0,
            "allowed_token_ids": list(range(1000, 1064)),
        },
    ),
}


def converse(engines, conversations, params, totals):
    """One batch. All engines go on from the replies of the first, which is the plain one."""
    chats = [[] for _ in conversations]
    for llm in engines:
        llm.reset_prefix_cache()
    for turns in zip(*conversations, strict=True):
        for chat, turn in zip(chats, turns, strict=True):
            chat.append({"role": "user", "content": turn})
        replies, first = {}, totals[engines[0]]["turns"] % len(engines)
        for llm in engines[first:] + engines[:first]:
            before, started = llm.llm_engine.stats, time.perf_counter()
            results = llm.chat(chats, params, use_tqdm=False)
            seconds, after = time.perf_counter() - started, llm.llm_engine.stats
            replies[llm] = [result.outputs[0] for result in results]
            totals[llm].update(
                turns=1,
                seconds=seconds,
                tokens=sum(len(reply.token_ids) for reply in replies[llm]),
                drafted=after.num_draft_tokens - before.num_draft_tokens,
                accepted=after.num_accepted_tokens - before.num_accepted_tokens,
            )
        for llm in engines:
            totals[llm]["differences"] += replies[llm] != replies[engines[0]]
        for chat, reply in zip(chats, replies[engines[0]], strict=True):
            chat.append({"role": "assistant", "content": reply.text})


def figures(total, plain):
    speed = total["tokens"] / total["seconds"]
    return {
        "tok/s": round(speed, 1),
        "ratio": round(speed * plain["seconds"] / plain["tokens"], 3),
        **{name: total[name] for name in ("tokens", "drafted", "accepted")},
        "same output": not total["differences"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speculative-config", nargs="+", type=json.loads, default=SPECULATIONS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--batches", type=int, default=3, help="for each workload, at most")
    parser.add_argument("--max-tokens", type=int, help="in place of each workload's own")
    parser.add_argument("--temperature", type=float, default=0.0)
    options = parser.parse_args()
    configs, size = [{"method": "none"}, *options.speculative_config], options.batch_size
    sizes = {"max_model_len": 2048, "kv_cache_memory_bytes": f"{max(size, 3) * 100}M"}
    with ExitStack() as stack:
        engines = [
            stack.enter_context(LLM(options.model, **sizes, speculative_config=config))
            for config in configs
        ]
        for llm in engines:
            llm.generate("Hello", SamplingParams(max_tokens=2), use_tqdm=False)  # touches weights
        for name in options.workloads:
            conversations, settings = WORKLOADS[name]
            limit = {"max_tokens": options.max_tokens} if options.max_tokens else {}
            params = SamplingParams(
                **{"temperature": options.temperature} | settings | limit, seed=0
            )
            totals = {llm: Counter() for llm in engines}
            for first in range(0, len(conversations), size)[: options.batches]:
                converse(engines, conversations[first : first + size], params, totals)
            for llm, config in zip(engines, configs, strict=True):
                found = figures(totals[llm], totals[engines[0]])
                print(json.dumps({"workload": name, **config, **found}), flush=True)


if __name__ == "__main__":
    main()
