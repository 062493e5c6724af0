"""Have the target answer your prompts, as data to train its draft on. Repeat the command to resume."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli import options as shared
from harness.errors import UserError
from harness.terminal import guard_output

if TYPE_CHECKING:
    from harness.regenerate.job import Answerer, RegenerateJob
    from harness.run.config import Config

_LOCAL_DEFAULTS = {"batch_size": 64, "precision": None}
_SERVER_DEFAULTS = {"server_model": None, "concurrency": 32, "retries": 5, "timeout": 600}


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    guard_output()
    config = shared.load_job(options).config

    from harness.regenerate.job import RegenerateJob, RegenerateOptions
    from harness.report.console import make_console

    request = RegenerateOptions(
        options.output.expanduser(), options.max_new_tokens, options.temperature, options.limit, options.part
    )
    job = RegenerateJob(config, request, make_console())
    if options.server:
        answerer = _served(config, options)
        job.run(lambda: answerer)
    else:
        job.run(lambda: _local(job, config, options))


def _local(job: "RegenerateJob", config: "Config", options: argparse.Namespace) -> "Answerer":
    from harness.generation.local import LocalGenerator
    from harness.models.language_model import LanguageModel

    device, dtype = shared.placement(config.train.device, options.precision or config.train.precision)
    model = LanguageModel.load(job.source, dtype, device, packs=False)
    return LocalGenerator(
        model, job.chat_format, batch_size=options.batch_size, temperature=options.temperature, seed=config.seed
    ).answer


def _served(config: "Config", options: argparse.Namespace) -> "Answerer":
    from harness.data.config import TextConfig
    from harness.generation.server import ServerGenerator, ServerOptions

    data = config.data.as_kind(TextConfig)
    if not data.use_template:
        raise UserError("A server always applies the chat template. Drop data.use_template=false, or --server.")
    if config.model.chat_template or data.template_date:
        key = "model.chat_template" if config.model.chat_template else "data.template_date"
        raise UserError(f"A server applies its own chat template, so {key} would be ignored. Drop it, or --server.")
    model = options.server_model or config.model.name
    connection = ServerOptions(options.server, model, options.concurrency, options.retries, options.timeout)
    return ServerGenerator(connection, data.template_args, temperature=options.temperature, seed=config.seed).answer


def _part(text: str) -> tuple[int, int]:
    part, _, parts = text.partition("/")
    if not (part.isdecimal() and parts.isdecimal() and 1 <= int(part) <= int(parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a part such as 1/2 or 2/2")
    return int(part), int(parts)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = shared.parser("regenerate", __doc__)
    shared.add_overrides(parser, "model.name=NAME data.path=FILE")
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FILE", help="the JSON Lines file to write or continue")
    add("--max-new-tokens", type=shared.positive_int, default=512, metavar="N", help="per answer (default: 512)")
    add("--temperature", type=shared.non_negative, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--limit", type=shared.positive_int, metavar="N", help="answer only the first N prompts")
    add("--part", type=_part, default=(1, 1), metavar="I/N", help="answer every Nth of them, from the Ith")
    add = parser.add_argument_group("on this machine").add_argument
    add("--batch-size", type=shared.positive_int, metavar="N", help="prompts at a time (default: 64)")
    add("--precision", choices=["fp32", "bf16"], help="default: as for training")
    add = parser.add_argument_group("through servers", "Any key is read from $OPENAI_API_KEY.").add_argument
    add("--server", action="append", metavar="URL", help="OpenAI-compatible, as http://HOST:PORT/v1; may be repeated")
    add("--server-model", metavar="NAME", help="what the servers call the model (default: model.name)")
    add("--concurrency", type=shared.positive_int, metavar="N", help="requests at a time in all (default: 32)")
    add("--retries", type=shared.count, metavar="N", help="per request (default: 5)")
    add("--timeout", type=shared.positive_int, metavar="SECONDS", help="per request (default: 600)")
    options = parser.parse_intermixed_args(arguments)

    used, unused = (_SERVER_DEFAULTS, _LOCAL_DEFAULTS) if options.server else (_LOCAL_DEFAULTS, _SERVER_DEFAULTS)
    for name in unused:
        if getattr(options, name) is not None:
            mode = "with" if options.server else "without"
            raise UserError(f"--{name.replace('_', '-')} has no effect {mode} --server. Drop it.")
    vars(options).update({name: default for name, default in used.items() if getattr(options, name) is None})
    return options
