"""Show how the data is read, and build its cache."""

from contextlib import closing

from harness.cli import options as shared


def main(arguments: list[str]) -> None:
    parser = shared.parser("data", __doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    shared.add_overrides(parser, "data.path=FILE loss=dpo")
    options = parser.parse_intermixed_args(arguments)
    config = shared.compose(options)

    from harness.cli.data import describe, describe_images
    from harness.data.config import TextConfig
    from harness.data.images.config import ImageConfig
    from harness.data.text.load import load_text_data
    from harness.models.source import ModelSource
    from harness.report.console import TaskProgress, make_console
    from harness.run.own import OwnData
    from harness.trace import listening

    with closing(TaskProgress(make_console(stderr=True))) as bars, listening(bars):
        source = ModelSource(config.model)
        if isinstance(config.data, ImageConfig):
            describe_images(config.loss.load_data(config.data, source), as_json=options.json)
        elif isinstance(config.data, OwnData):
            describe(config.load_data(source), source.tokenizer, as_json=options.json)
        else:
            splits = load_text_data(config.data.as_kind(TextConfig), source.tokenizer, pairs=config.loss.reads_pairs)
            describe(splits, source.tokenizer, as_json=options.json)
