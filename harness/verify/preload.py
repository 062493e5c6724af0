"""The fork server's imports. It inherits the autoload variable, which transformers must obey there too."""

from harness.diag import autoload
from harness.imports import import_frozen
from harness.run.preload import SLOW_IMPORTS

autoload.request(None)
for name in SLOW_IMPORTS:
    import_frozen(name)
