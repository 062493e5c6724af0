"""The fork server's first import. It inherits the autoload variable, which transformers must obey there too."""

from harness.diag import autoload

autoload.request(None)
