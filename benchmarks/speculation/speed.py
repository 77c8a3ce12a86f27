"""Times an engine that speculates against a plain one, on the same prompts.

The two take turns, prompt by prompt. Times include the prompts, with no prefix cache, and the
steps in which the draft length is still being found.
"""

import argparse
import json
import time

from benchmarks.speculation.distil_prompts import HELD_OUT
from paceline import LLM, SamplingParams

NGRAM = {"method": "ngram", "num_speculative_tokens": 8}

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
WORKLOADS = {
    "repeats": [
        f"Repeat this text word for word:\n\n{REPORT}",
        f"Rename the function to top_customers. Give only the code.\n\n```python\n{CODE}\n```",
        f"Copy the following text exactly:\n\n{RECIPE}",
    ],
    "fresh": HELD_OUT,
}


def timed(llm, prompts, params):
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    started = time.perf_counter()
    results = llm.chat(chats, params, use_tqdm=False)
    return time.perf_counter() - started, [result.outputs[0].token_ids for result in results]


def compare(plain, drafting, batches, params):
    seconds, tokens, before = {plain: 0.0, drafting: 0.0}, 0, drafting.llm_engine.stats
    is_same = True
    for turn, prompts in enumerate(batches):
        outputs = []
        for llm in (plain, drafting) if turn % 2 else (drafting, plain):
            elapsed, token_ids = timed(llm, prompts, params)
            seconds[llm] += elapsed
            outputs.append(token_ids)
        is_same &= outputs[0] == outputs[1]
        tokens += sum(map(len, outputs[0]))
    after = drafting.llm_engine.stats
    return {
        "tokens": tokens,
        "plain tok/s": round(tokens / seconds[plain], 1),
        "speculating tok/s": round(tokens / seconds[drafting], 1),
        "ratio": round(seconds[plain] / seconds[drafting], 3),
        "drafted": after.num_draft_tokens - before.num_draft_tokens,
        "accepted": after.num_accepted_tokens - before.num_accepted_tokens,
        "same output": is_same,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speculative-config", type=json.loads, default=NGRAM)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--batches", type=int, default=8, help="for each workload, at most")
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--temperature", type=float, default=0.0)
    options = parser.parse_args()
    params = SamplingParams(temperature=options.temperature, seed=0, max_tokens=options.max_tokens)
    sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": "2G", "enable_prefix_caching": False}
    with (
        LLM(options.model, **sizes) as plain,
        LLM(options.model, **sizes, speculative_config=options.speculative_config) as drafting,
    ):
        for llm in (plain, drafting):
            timed(llm, ["Hello"], SamplingParams(max_tokens=2))  # touches the weights
        for name in options.workloads:
            prompts, size = WORKLOADS[name], options.batch_size
            batches = [prompts[first : first + size] for first in range(0, len(prompts), size)]
            figures = compare(plain, drafting, batches[: options.batches], params)
            print(json.dumps({"workload": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
