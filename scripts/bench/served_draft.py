"""A draft's gain in llama.cpp: greedy answers of two running servers, one with the draft and one with the target alone.

python scripts/bench/served_draft.py gsm8k_test.jsonl URL_WITH_DRAFT URL_WITHOUT

Unlike `harness decode --server` it decodes nothing itself, so many prompts are cheap.
"""

import argparse
import json
from pathlib import Path

import httpx
import numpy as np

NEW_TOKENS, RESAMPLES = 128, 10_000


def answer(server: httpx.Client, question: str) -> tuple[str, tuple[int, float]]:
    """The text; and the tokens after the first, with their seconds by the server's own timer."""
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": NEW_TOKENS}
    reply = server.post("/v1/chat/completions", json=request).raise_for_status().json()
    timings = reply["timings"]
    return reply["choices"][0]["message"]["content"], (timings["predicted_n"] - 1, timings["predicted_ms"] / 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path, help="GSM8K, as JSON lines")
    parser.add_argument("urls", nargs=2, metavar="URL")
    parser.add_argument("--limit", type=int, default=40)
    options = parser.parse_args()
    questions = [json.loads(line)["question"] for line in options.questions.read_text().splitlines()[: options.limit]]
    servers = [httpx.Client(base_url=url, timeout=600, trust_env=False) for url in options.urls]
    for server in servers:
        answer(server, "Hello.")  # to warm up
    pairs = [[answer(server, question) for server in servers] for question in questions]

    work = np.array([[timing for _, timing in pair] for pair in pairs])  # [prompt, server, (tokens, seconds)]
    drafted, alone = np.divide(*work.sum(0).T)
    resampled = np.divide(*np.random.default_rng(0).choice(work, (RESAMPLES, len(work))).sum(1).T)
    low, high = np.percentile(np.divide(*resampled), [2.5, 97.5])
    same = sum(ours == theirs for (ours, _), (theirs, _) in pairs)
    print(f"{same} of {len(pairs)} answers are the same.")
    print(f"{drafted:.1f} against {alone:.1f} tokens/s: {drafted / alone:.2f}x ({low:.2f} to {high:.2f} over prompts)")


if __name__ == "__main__":
    main()
