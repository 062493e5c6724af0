"""The modules that take a job seconds to import. A process that forks jobs imports them once."""

SLOW_IMPORTS = (
    "harness.run.job",
    "harness.data.text.load",
    "harness.distributed.fsdp",
    "harness.engine.checkpoint_state",
    "harness.report.page.run",
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "numpy.ma",
)
