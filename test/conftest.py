import atexit
import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Nothing in the suite may look for a server that it has not started.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
os.environ.update(AWS_EC2_METADATA_DISABLED="true")

# Nor may it use, or fill, this machine's cache of chunks and indexes.
os.environ["DATAPIPES_CACHE_DIR"] = tempfile.mkdtemp(prefix="datapipes-test-")
atexit.register(shutil.rmtree, os.environ["DATAPIPES_CACHE_DIR"], ignore_errors=True)
