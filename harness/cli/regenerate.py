"""Have the target answer your prompts, as data to train its draft on. Repeat the command to resume."""

import argparse
from pathlib import Path

from harness.cli import options as shared


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    config = shared.compose(options)

    from harness.losses.draft.decoding.cache import check_cacheable
    from harness.regenerate.job import Answerer, Job, Request
    from harness.regenerate.local import LocalTarget
    from harness.report.console import make_console

    request = Request(options.output.expanduser(), options.max_new_tokens, options.temperature, options.limit)
    job = Job(config, request, make_console())

    def local() -> Answerer:
        check_cacheable(job.source.config, job.source.name, "Serve it, and use --server.")
        device, dtype = shared.placement(config.train.device, options.precision or config.train.precision)
        model = job.source.causal_lm(dtype).to(device)
        return LocalTarget(
            model, job.chat_format, batch_size=options.batch_size, temperature=options.temperature, seed=config.seed
        ).answer

    job.run(local)


def _parser() -> argparse.ArgumentParser:
    parser = shared.parser("regenerate", __doc__)
    shared.add_overrides(parser, "model.name=NAME data.path=FILE")
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FILE", help="the JSON Lines file to write or continue")
    add("--max-new-tokens", type=shared.positive_int, default=512, metavar="N", help="per answer (default: 512)")
    add("--temperature", type=shared.non_negative, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--limit", type=shared.positive_int, metavar="N", help="answer only the first N prompts")
    add("--batch-size", type=shared.positive_int, default=64, metavar="N", help="prompts at a time (default: 64)")
    add("--precision", choices=["fp32", "bf16"], help="default: as for training")
    return parser
