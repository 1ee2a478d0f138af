"""The real packages that build on torch's loader. `make test-clients` installs them."""

import os

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
